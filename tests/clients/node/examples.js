// The Node examples of ../test_framework_examples.py. Each returns the structured output, or the final text.
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, Output, stepCountIs, streamText, tool } from "ai";
import { zodFunction, zodResponseFormat, zodTextFormat } from "openai/helpers/zod";
import { z } from "zod";
import { createClient } from "./with-openai.js";

const INSTRUCTIONS = "Answer briefly.";
const City = z.object({ name: z.string(), lake_count: z.number().int() });
const WeatherArguments = z.object({ city: z.string() });

const buildMessages = (job) => [
  { role: "developer", content: INSTRUCTIONS },
  { role: "user", content: job.prompt },
];

export async function parseOpenaiChat(job) {
  const { completions } = createClient(job).chat;
  const request = { model: job.model, messages: buildMessages(job), response_format: zodResponseFormat(City, "city") };
  const completion = await (job.stream ? completions.stream(request).finalChatCompletion() : completions.parse(request));
  return completion.choices[0].message.parsed;
}

export async function parseOpenaiResponse(job) {
  const { responses } = createClient(job);
  const request = { model: job.model, input: buildMessages(job), text: { format: zodTextFormat(City, "city") } };
  const response = await (job.stream ? responses.stream(request).finalResponse() : responses.parse(request));
  return response.output_parsed;
}

export async function runOpenaiZodTools(job) {
  const tools = [zodFunction({ name: job.tool.name, parameters: WeatherArguments, function: job.runTool })];
  const request = { model: job.model, messages: buildMessages(job), stream: job.stream, tools };
  return createClient(job).chat.completions.runTools(request).finalContent();
}

// `api` is "chat" or "responses". Without `output`, the result's `output` is the final text.
async function generateOutput(job, api, output) {
  const openai = createOpenAI({ baseURL: `${job.url}/v1`, apiKey: job.key });
  const request = { model: openai[api](job.model), instructions: INSTRUCTIONS, prompt: job.prompt, output };
  if (job.tool) {
    const { name, description } = job.tool;
    request.tools = { [name]: tool({ description, inputSchema: WeatherArguments, execute: job.runTool }) };
    request.stopWhen = stepCountIs(5);
  }
  if (!job.stream) return (await generateText(request)).output;
  return streamText({ ...request, onError: ({ error }) => job.reportError(error) }).output;
}

export const generateAiSdkChatObject = (job) => generateOutput(job, "chat", Output.object({ schema: City }));
export const generateAiSdkChatText = (job) => generateOutput(job, "chat");
export const generateAiSdkResponsesObject = (job) => generateOutput(job, "responses", Output.object({ schema: City }));
export const generateAiSdkResponsesText = (job) => generateOutput(job, "responses");
