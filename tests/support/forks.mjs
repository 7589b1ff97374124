// Continues one conversation through OpenAI's API, forks it, and scores the texts by their letters.

import { json } from "node:stream/consumers";

async function ask(...messages) {
  const body = JSON.stringify({ messages, max_tokens: 14 });
  const url = `${process.env.OPENAI_BASE_URL}/chat/completions`;
  const reply = await (await fetch(url, { method: "POST", body })).json();
  return reply.choices[0].message;
}

const row = await json(process.stdin);
const question = { role: "user", content: `program ${row.seed}` };
const first = await ask(question);
const second = await ask(question, first, { role: "user", content: "go on" });
const third = await ask(question, first, { role: "user", content: "or else" });
const letters = [...(first.content + second.content + third.content)];
const sum = letters.reduce((total, letter) => total + letter.codePointAt(0), 0);
console.log("an earlier line");
console.log(JSON.stringify({ score: (sum % 7) / 7, seed: row.seed }));
