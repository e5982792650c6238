// A customer's conversation through the official client. It prints the thread after each stage.
import { HttpAgent } from "@ag-ui/client";

const url = process.argv[2];
const agent = new HttpAgent({ url: `${url}agui`, threadId: "a", headers: { Authorization: "Bearer a" } });
const tools = [{ name: "locate", description: "Get the location.", parameters: { type: "object", properties: {} } }];
const stages = {};

function recordThread(stage) {
  stages[stage] = agent.messages.map((message) => message.content ?? message.toolCalls[0].function.name);
}

function sendMessage(id, content) {
  agent.addMessage({ id, role: "user", content });
  return agent.runAgent({ tools });
}

async function callInspector(name, body) {
  const headers = { Authorization: "Bearer staff", "Content-Type": "application/json" };
  const response = await fetch(`${url}api/${name}`, { method: "POST", headers, body: JSON.stringify(body) });
  if (!response.ok) throw new Error(await response.text());
}

await sendMessage("m1", "Helo");
agent.setMessages([]);
await sendMessage("m1", "Hello");
recordThread("edit");

agent.setMessages(agent.messages.slice(0, 1));
await agent.runAgent({ tools });
recordThread("regenerate");

await sendMessage("m2", "Pay");
const [approval] = agent.pendingInterrupts;
const shownCall = agent.messages.at(-1).toolCalls.find((call) => call.id === approval.toolCallId);
stages.approvalRequest = [approval.reason, shownCall.function.arguments];
await agent.runAgent({ tools, resume: [{ interruptId: approval.id, status: "resolved", payload: { approved: true } }] });
recordThread("approval");

await sendMessage("m3", "Where am I?");
agent.addMessage({ id: "t1", role: "tool", toolCallId: agent.messages.at(-1).toolCalls[0].id, content: "Oslo" });
await agent.runAgent({ tools });
recordThread("clientTool");

await callInspector("transfer", { session: "a", target: "Manager" });
await sendMessage("m4", "Anyone there?");
await callInspector("say", { session: "a", text: "Yes." });
await agent.runAgent({ tools });
recordThread("takeover");

console.log(JSON.stringify(stages));
