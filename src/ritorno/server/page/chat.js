// The conversation, and the form that adds to it.

import { decodedImages, mark, showFailure, showQuestion, showReply } from "./messages.js";
import { BROKEN, Failure, byId, chunks, element, failureOf, request } from "./server.js";

let conversation = [];
let attached = [];
let running = null;

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Failure(`The file ${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

function attach(files) {
  attached = files;
  const chips = files.map((file) => {
    const chip = element("button", "chip", `${file.name} ×`);
    Object.assign(chip, { type: "button", ariaLabel: `Remove ${file.name}` });
    chip.onclick = () => attach(attached.filter((other) => other !== file));
    return chip;
  });
  byId("attached").replaceChildren(...chips);
}

// Returns the mark that the reply needs, if it has not ended by itself.
async function stream(messages, reply, signal) {
  const system = byId("system").value.trim();
  const body = JSON.stringify({
    model: byId("model").value || null,
    messages: [...(system ? [{ role: "system", content: system }] : []), ...messages],
    temperature: byId("temperature").valueAsNumber, // Empty is NaN, which is sent as null.
    stream: true,
    stream_options: { include_usage: true },
  });
  const limit = Number(byId("model").selectedOptions[0]?.dataset.tokens);
  let [ending, tokens] = [null, 0];
  for await (const chunk of chunks(await request("v1/chat/completions", { method: "POST", body, signal }))) {
    if (chunk.error) throw failureOf(chunk.error, 500);
    reply.add(chunk.choices[0]?.delta ?? {});
    ending ??= chunk.choices[0]?.finish_reason;
    tokens = chunk.usage?.total_tokens;
  }
  if (!ending) throw new Failure(BROKEN);
  if (ending !== "length") return null;
  return tokens >= limit ? "Cut off: the context is full. Clear the chat to go on." : "Cut off at the length limit.";
}

function setRunning(controller) {
  running = controller;
  // Stop is a button of its own, so that a double click on Send cannot land on it.
  if (document.activeElement === byId(controller ? "send" : "stop")) byId("prompt").focus();
  byId("send").disabled = Boolean(controller);
  byId("stop").disabled = !controller;
}

function requireOnlyText(files) {
  if (files.length) throw new Failure("This model cannot see images. Remove them, and send the message again.");
  if (conversation.some((message) => message.role === "user" && message.content.length > 1)) {
    throw new Failure("This chat holds an image, which this model cannot see. Pick another model, or clear the chat.");
  }
}

async function ask(text, files) {
  setRunning(new AbortController());
  showFailure(null);
  const { signal } = running;
  let question, reply, messages;
  try {
    if (byId("model").selectedOptions[0]?.dataset.images === "false") requireOnlyText(files);
    const urls = await Promise.all(files.map(dataUrl));
    const pictures = await decodedImages(urls);
    signal.throwIfAborted();
    const images = urls.map((url) => ({ type: "image_url", image_url: { url } }));
    messages = [...conversation, { role: "user", content: [...images, { type: "text", text }] }];
    [question, reply] = [showQuestion(text, pictures), showReply()];
    reply.end(await stream(messages, reply, signal));
  } catch (problem) {
    if (signal.reason === "cleared") return;
    if (!signal.aborted || !reply?.text()) {
      reply?.node.remove();
      return giveBack(text, files, question, signal.aborted ? null : problem);
    }
    reply.end("Stopped.");
  } finally {
    setRunning(null);
  }
  conversation = [...messages, { role: "assistant", content: reply.text() }];
}

// A message that got no answer leaves the history. It returns to the form, or if another is there,
// it stays in the pane with a mark.
function giveBack(text, files, question, problem) {
  let retry;
  if (!byId("prompt").value && !attached.length) {
    question?.remove();
    byId("prompt").value = text;
    attach(files);
    retry = () => byId("composer").requestSubmit();
  } else {
    const kept = question ?? showQuestion(text, []);
    mark(kept, "Not answered. The model does not see this message.");
    retry = () => {
      kept.remove();
      ask(text, files);
    };
  }
  byId("retry").onclick = () => running || retry();
  if (problem) showFailure(problem instanceof Failure ? problem : new Failure(BROKEN));
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  const [text, files] = [byId("prompt").value.trim(), attached];
  if (running || (!text && !files.length)) return;
  byId("prompt").value = "";
  attach([]);
  ask(text, files);
};

byId("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};

for (const id of ["system", "temperature"]) {
  byId(id).onkeydown = (event) => {
    if (event.key === "Enter") event.preventDefault();
  };
}

byId("model").onchange = () => showFailure(null);

byId("images").onchange = (event) => {
  attach([...attached, ...event.target.files]);
  event.target.value = "";
};

byId("attach").onclick = () => byId("images").click();
byId("stop").onclick = () => running?.abort();
byId("clear").onclick = () => {
  running?.abort("cleared");
  conversation = [];
  byId("messages").replaceChildren();
  showFailure(null);
};
