// The pane of messages.

import { Shutout, byId, element } from "./server.js";

const NEAR_END_PIXELS = 24;

// The pane follows a growing reply only if the reader has not scrolled away from its end.
export function keepingPlace(change) {
  const pane = byId("messages");
  const follows = pane.scrollHeight - pane.scrollTop - pane.clientHeight < NEAR_END_PIXELS;
  change();
  if (follows) pane.scrollTop = pane.scrollHeight;
}

function show(role, ...children) {
  const message = element("div", `message ${role}`, ...children);
  byId("messages").append(message);
  byId("messages").scrollTop = byId("messages").scrollHeight;
  return message;
}

// An image has no height until it is decoded, and would push the reply out of sight afterwards.
export async function decodedImages(urls) {
  const images = urls.map((src) => Object.assign(new Image(), { src, alt: "An upload" }));
  await Promise.allSettled(images.map((image) => image.decode()));
  return images;
}

export const showQuestion = (text, images) => show("user", ...images, text);

export const mark = (message, note) => keepingPlace(() => message.append(element("span", "mark", note)));

export function showReply() {
  const [thoughts, content] = [element("div", ""), element("span", "content")];
  const reasoning = element("details", "reasoning", element("summary", "", "Reasoning"), thoughts);
  reasoning.open = reasoning.hidden = true;
  const wait = element("span", "wait", "Waiting for the first token…");
  const node = show("assistant", wait, reasoning, content);
  return {
    node,
    text: () => content.textContent,
    add: (delta) =>
      keepingPlace(() => {
        if (delta.reasoning || delta.content) wait.remove();
        reasoning.hidden &&= !delta.reasoning;
        thoughts.append(delta.reasoning ?? "");
        content.append(delta.content ?? "");
      }),
    end(note) {
      wait.remove();
      if (note) mark(node, note);
    },
  };
}

let shutoutTime = Infinity;

export function dropShutoutBefore(time) {
  if (shutoutTime < time) showFailure(null);
}

// It lies outside the pane, so that it is in sight however long the chat is.
export function showFailure(failure) {
  shutoutTime = failure instanceof Shutout ? performance.now() : Infinity;
  keepingPlace(() => {
    byId("failure").hidden = !failure;
    byId("failure-text").textContent = failure?.message ?? "";
    byId("failure-detail").textContent = failure?.detail ?? "";
  });
}
