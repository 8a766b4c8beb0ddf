// The Vercel AI SDK's own tool loop.
import { createDeepSeek } from "@ai-sdk/deepseek";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { generateText, jsonSchema, stepCountIs, streamText, tool } from "ai";

async function runToolLoop(createProvider, job, { strict, timeout } = {}) {
  const provider = createProvider({ name: "deepseek", baseURL: job.url, apiKey: job.key });
  const request = { model: provider(job.model), prompt: job.prompt, stopWhen: stepCountIs(5), timeout };
  if (job.tool) {
    const inputSchema = jsonSchema(job.tool.parameters);
    request.tools = { [job.tool.name]: tool({ inputSchema, strict, execute: job.runTool }) };
  }
  if (!job.stream) return (await generateText(request)).text;
  // The tests check both: `text` must reject for an invalid completion, and onError must not run for a valid one.
  return streamText({ ...request, onError: ({ error }) => job.reportError(error) }).text;
}

export const runAiSdkDeepSeek = (job) => runToolLoop(createDeepSeek, job);
export const runAiSdkWithStrictTool = (job) => runToolLoop(createDeepSeek, job, { strict: true });
export const runAiSdkWithChunkTimeout = (job) => runToolLoop(createDeepSeek, job, { timeout: { chunkMs: 2000 } });
export const runAiSdkCompatible = (job) => runToolLoop(createOpenAICompatible, job);
