import { byId, element, request } from "./server.js";

let conversation = [];
let running = null;

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

function show(role, ...children) {
  const message = element("div", `message ${role}`, ...children);
  byId("messages").append(message);
  message.scrollIntoView({ block: "end" });
  return message;
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let held = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const frames = (held + piece.value).split("\n\n");
    held = frames.pop();
    for (const frame of frames) if (frame !== "data: [DONE]") yield JSON.parse(frame.slice(6));
  }
}

async function ask(text, urls, signal) {
  const images = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  const messages = [...conversation, { role: "user", content: [...images, { type: "text", text }] }];
  show("user", ...urls.map((src) => Object.assign(new Image(), { src, alt: "An upload" })), text);
  const [reasoning, content] = [element("span", "reasoning"), element("span", "content")];
  const reply = show("assistant", reasoning, content);
  try {
    const body = JSON.stringify({ messages, stream: true });
    const response = await request("v1/chat/completions", { method: "POST", body, signal });
    for await (const chunk of chunks(response)) {
      if (chunk.error) throw new Error(chunk.error.message);
      reasoning.append(chunk.choices[0].delta.reasoning ?? "");
      content.append(chunk.choices[0].delta.content ?? "");
      reply.scrollIntoView({ block: "end" });
    }
  } catch (problem) {
    if (!signal.aborted) return reply.append(element("span", "error", problem.message));
  }
  if (reply.isConnected) {
    conversation = [...messages, { role: "assistant", content: content.textContent }];
  }
}

byId("composer").onsubmit = async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  const [text, files] = [byId("prompt").value.trim(), [...byId("images").files]];
  if (!text && !files.length) return;
  event.target.reset();
  running = new AbortController();
  byId("send").textContent = "Stop";
  try {
    await ask(text, await Promise.all(files.map(dataUrl)), running.signal);
  } finally {
    running = null;
    byId("send").textContent = "Send";
  }
};

byId("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) byId("composer").requestSubmit();
};

byId("clear").onclick = () => {
  running?.abort();
  conversation = [];
  byId("messages").replaceChildren();
};
