// Requests to the server, and elements whose content is always text.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

export const UNREACHABLE = "The server cannot be reached.";

// Its message is a sentence for a person. The server's own words, if they differ, are the detail.
export class Failure extends Error {
  constructor(message, detail = "") {
    super(message);
    this.detail = detail;
  }
}

// Its cause is gone as soon as any request gets through.
export class Shutout extends Failure {}

export function failureOf(error, status, hadKey = false) {
  const { message = "", code } = error ?? {};
  if (status === 401 && hadKey) return new Shutout("This key is wrong. Correct it at the top.");
  if (status === 401) return new Shutout("The server needs its API key. Enter it at the top.");
  if (code === "context_length_exceeded") {
    return new Failure("The conversation is too long for this model. Clear it, or write less.", message);
  }
  if (code === "model_not_found") return new Failure("The server no longer has this model.", message);
  if (status === 503) return new Failure("The server is too busy, or is shutting down.", message);
  if (status < 500) return new Failure("The server could not take this message.", message);
  return new Failure("The server failed to answer.", message);
}

export async function request(path, options = {}) {
  const key = byId("key").value.trim();
  if (/[^ -~]/.test(key)) throw new Shutout("The API key has a character that no key can have.");
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Shutout(UNREACHABLE);
  });
  if (response.status === 401) byId("key-field").hidden = false;
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // A proxy's error is not JSON.
  throw failureOf(body?.error, response.status, Boolean(key));
}

export const BROKEN = "The connection to the server broke during the reply.";

export async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let held = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const frames = (held + piece.value).split("\n\n");
    held = frames.pop();
    for (const frame of frames) if (frame !== "data: [DONE]") yield JSON.parse(frame.slice(6));
  }
}
