// Asking Octavo's part of the server.
import { api } from "../../scripts/api.js";

const PATIENCE_MS = 60_000; // the server may be busy importing or sampling

/** POST to a path of ComfyUI's. Returns the answer, or throws an error with a message for the user. */
export async function post(path, body) {
  const headers = { "Content-Type": "application/json" };
  const options = { method: "POST", headers, body: JSON.stringify(body), signal: AbortSignal.timeout(PATIENCE_MS) };
  const reply = await api.fetchApi(path, options).catch(() => {
    throw Error("The server did not answer.");
  });
  const answer = await reply.json().catch(() => ({}));
  if (reply.ok) return answer;
  const { message, details } = answer.error ?? {}; // ComfyUI's own refusals have these
  throw Error([message, details].filter(Boolean).join(": ") || answer.error || `The server answered ${reply.status}.`);
}

export const get = async (path) => (await api.fetchApi(path, { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
