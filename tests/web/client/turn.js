// A customer's turn through the official client, which also verifies the order and shape of the events.
import { HttpAgent } from "@ag-ui/client";

const agent = new HttpAgent({ url: process.argv[2], threadId: "a", headers: { Authorization: `Bearer ${process.argv[3]}` } });
const steps = [];
const listener = { onStepStartedEvent: ({ event }) => void steps.push(event.stepName) };

agent.addMessage({ id: "m1", role: "user", content: "Shoes, please" });
await agent.runAgent({}, listener);
const [question] = agent.pendingInterrupts;
const resume = [{ interruptId: question.id, status: "resolved", payload: 42 }];
const { result } = await agent.runAgent({ resume }, listener);
await agent.runAgent({ resume }, listener); // as after a lost connection
const messages = agent.messages.map((message) => message.content);
console.log(JSON.stringify({ steps, question: question.message, result, messages, open: agent.pendingInterrupts }));
