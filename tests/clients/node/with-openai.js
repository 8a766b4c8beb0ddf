// The openai package.
import OpenAI from "openai";
import OpenAI6 from "openai-6"; // Its Responses helper throws on an unknown event type.

export const createClient = (job, Client = OpenAI) => new Client({ baseURL: `${job.url}/v1`, apiKey: job.key });
const buildTools = (job, declare) => (job.tool ? [{ type: "function", ...declare(job.tool) }] : undefined);

export async function runOpenaiChat(job) {
  const { completions } = createClient(job).chat;
  const messages = [{ role: "user", content: job.prompt }];
  const tools = buildTools(job, (tool) => ({ function: tool }));
  const request = { model: job.model, messages, stream: job.stream, tools };
  for (;;) {
    const response = await completions.create(request);
    const message = job.stream ? await accumulateMessage(response) : response.choices[0].message;
    if (!message.tool_calls?.length) return message.content;
    messages.push(message);
    for (const toolCall of message.tool_calls) {
      const content = job.runTool(JSON.parse(toolCall.function.arguments));
      messages.push({ role: "tool", tool_call_id: toolCall.id, content });
    }
  }
}

async function accumulateMessage(chunks) {
  const message = { role: "assistant", content: "", reasoning_content: "", tool_calls: [] };
  for await (const chunk of chunks) {
    const { delta } = chunk.choices[0];
    message.content += delta.content ?? "";
    message.reasoning_content += delta.reasoning_content ?? "";
    for (const fragment of delta.tool_calls ?? []) {
      const toolCall = (message.tool_calls[fragment.index] ??= fragment);
      if (toolCall !== fragment) toolCall.function.arguments += fragment.function.arguments;
    }
  }
  return message;
}

export async function runOpenaiTools(job) {
  const tools = buildTools(job, (tool) => ({ function: { ...tool, function: job.runTool, parse: JSON.parse } })) ?? [];
  const request = { model: job.model, messages: [{ role: "user", content: job.prompt }], stream: job.stream, tools };
  return createClient(job).chat.completions.runTools(request).finalContent();
}

export const runOpenai6Responses = (job) => runOpenaiResponses(job, OpenAI6);

export async function runOpenaiResponses(job, Client) {
  const { responses } = createClient(job, Client);
  const input = [{ role: "user", content: job.prompt }];
  const request = { model: job.model, input, tools: buildTools(job, (tool) => tool) };
  for (;;) {
    const results = [];
    const runToolCall = ({ type, call_id, arguments: json }) => {
      if (type !== "function_call") return;
      results.push({ type: "function_call_output", call_id, output: job.runTool(JSON.parse(json)) });
    };
    const response = await (job.stream
      ? responses.stream(request).on("response.output_item.done", ({ item }) => runToolCall(item)).finalResponse()
      : responses.create(request));
    if (!job.stream) response.output.forEach(runToolCall);
    if (!results.length) return response.output_text;
    input.push(...response.output, ...results);
  }
}
