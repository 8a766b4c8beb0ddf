// Reads one job per line and writes one result per line. An unhandled rejection exits, as it would in an application.
import { createInterface } from "node:readline";
import * as examples from "./examples.js";
import * as aiSdk from "./with-ai-sdk.js";
import * as openai from "./with-openai.js";

const adapters = { ...examples, ...aiSdk, ...openai };

for await (const line of createInterface({ input: process.stdin })) {
  const job = JSON.parse(line);
  const result = { toolInvocations: [] };
  job.runTool = ({ city }) => {
    result.toolInvocations.push(city);
    return job.forecast;
  };
  job.reportError = (error) => void (result.error ??= `${error.name}: ${error.message}`);
  result.output = await adapters[job.adapter](job).catch(job.reportError);
  console.log(JSON.stringify(result));
}
