// An agent in Node, without any package. It asks the policy a sum, and scores the answer.
//
// megarl train --config quickstart rollout.agent_command='node examples/node_agent.mjs'

import { json } from "node:stream/consumers";

const row = await json(process.stdin);
const response = await fetch(`${process.env.OPENAI_BASE_URL}/chat/completions`, {
  method: "POST",
  headers: { "Content-Type": "application/json" },
  body: JSON.stringify({ messages: [{ role: "user", content: row.question }] }),
});
const reply = await response.json();
if (reply.error) throw new Error(reply.error.message);

const numbers = reply.choices[0].message.content?.match(/-?\d+/g) ?? [];
console.log(JSON.stringify({ score: Number(numbers.at(-1) === String(row.answer)) }));
