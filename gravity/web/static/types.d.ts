// The data that the server sends. Only the type checker reads this file.

interface JSON {
  rawJSON(text: string): unknown;
  isRawJSON(value: unknown): value is { rawJSON: string };
}

interface Member {
  name: string;
  description: string | null;
  kind: "agent" | "router" | "human";
}

interface TeamInfo {
  entry: string;
  members: Member[];
  durable: boolean;
  operator: string;
  prefix: string;
}

interface Schema {
  $ref?: string;
  $defs?: Record<string, Schema>;
  type?: string | string[];
  anyOf?: Schema[];
  enum?: unknown[];
  const?: unknown;
  format?: string;
  description?: string;
  default?: unknown;
  properties?: Record<string, Schema>;
  required?: string[];
  minimum?: number;
  maximum?: number;
  exclusiveMinimum?: number;
  exclusiveMaximum?: number;
  minLength?: number;
  maxLength?: number;
}

/** The fields of all stored event types. gravity/events.py says which type has which. */
interface StoredEvent {
  type: string;
  seq: number;
  time: number;
  agent: string;
  run_id: string | null;
  internal: boolean;
  transcript: { agent: string | null; text: string }[];
  args?: Record<string, unknown> | null;
  branch?: string | null;
  by?: string | null;
  calls?: { tool: string }[];
  changes?: unknown;
  content?: unknown;
  correction?: string | null;
  data?: unknown;
  ends_turn?: boolean;
  error?: string | null;
  expires_at?: number | null;
  handoff?: unknown;
  kind?: string;
  location?: string | null;
  message?: string | number;
  message_id?: string | null;
  name?: string;
  outcome?: string;
  partial?: boolean;
  patch?: unknown;
  payload?: unknown;
  reason?: string;
  reasoning?: string | null;
  refused?: unknown;
  request_id?: string;
  result?: string;
  results?: string | null;
  retry_at?: number | null;
  returned?: boolean;
  same_turn?: boolean;
  schema?: Schema | null;
  signal?: string | null;
  source?: string;
  status?: string;
  target?: string;
  target_branch?: string | null;
  text?: string | null;
  tool?: string | null;
  usage?: { input_tokens: number | null; output_tokens: number | null } | null;
  value?: unknown;
}

interface LiveEvent {
  type: string;
  run_id: string;
  agent: string;
  internal: boolean;
  seq: number | null;
  text: string | null;
}

interface CurrentState {
  state: Record<string, unknown>;
  running?: boolean;
  failure?: string | null;
  failed?: boolean;
  retry_at?: number | null;
  delegated?: boolean;
}

type Update = { type: "session" | "ping" } | { type: "lists"; version: string } | { type: "live"; event: LiveEvent };

interface InboxRow {
  id: string;
  kind: string;
  session_id: string;
  agent: string;
  tool: string | null;
  message: string;
  arguments: string[];
  opened_at: number;
}

interface SessionRow {
  id: string;
  agent: string;
  status: string;
  updated: number;
}

interface GraphEdge {
  source: number;
  target: number;
  kind: string;
  points: number[][];
  tip: number[];
}

interface ModelMessage {
  role: string;
  content: unknown;
  tool_calls?: { function: { name: string; arguments: string } }[];
}

interface Responses {
  team: TeamInfo;
  graph: {
    box: number[];
    node_height: number;
    nodes: number[][];
    teams: number[][];
    edges: GraphEdge[];
    hidden_count: number;
  };
  sessions: { rows: SessionRow[]; more: boolean; scan_limit: number | null };
  inbox: { rows: InboxRow[]; offset: number; page_size: number; match_count: number; total: number; tools: string[] };
  events: { events: StoredEvent[]; more?: boolean; now?: CurrentState };
  view: {
    messages: ModelMessage[];
    tools: { function: { name: string; description?: string; parameters: unknown } }[];
    computed: string[];
  };
  usage: { name: string; calls: number; unreported: number; tokens: (number | null)[]; cost: number | null }[];
  decide: null;
  message: null;
  say: null;
  transfer: null;
  resume: null;
  stop: null;
  retry: null;
  fork: null;
}
