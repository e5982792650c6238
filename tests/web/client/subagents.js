// An operator's turn with branches and an approval. The official client verifies the subagents' events.
import { HttpAgent } from "@ag-ui/client";

const agent = new HttpAgent({ url: `${process.argv[2]}agui`, threadId: "a", headers: { Authorization: "Bearer staff" } });

agent.addMessage({ id: "m1", role: "user", content: "Review" });
await agent.runAgent();
const resume = agent.pendingInterrupts.map(({ id }) => ({ interruptId: id, status: "resolved", payload: { approved: true } }));
const { result } = await agent.runAgent({ resume });
const subagentCount = new Set(agent.messages.map((message) => message.subagentRunId).filter(Boolean)).size;
console.log(JSON.stringify({ result, subagentCount }));
