// The pane of messages.

import { byId, element } from "./server.js";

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

export function showQuestion(text, urls) {
  return show("user", ...urls.map((src) => Object.assign(new Image(), { src, alt: "An upload" })), text);
}

export function showReply() {
  const [thoughts, content] = [element("div", ""), element("span", "content")];
  const reasoning = element("details", "reasoning", element("summary", "", "Reasoning"), thoughts);
  reasoning.open = reasoning.hidden = true;
  const node = show("assistant", reasoning, content);
  return {
    node,
    text: () => content.textContent,
    add: (delta) =>
      keepingPlace(() => {
        reasoning.hidden &&= !delta.reasoning;
        thoughts.append(delta.reasoning ?? "");
        content.append(delta.content ?? "");
      }),
    mark: (note) => keepingPlace(() => node.append(element("span", "mark", note))),
  };
}

// It lies outside the pane, so that it is in sight however long the chat is.
export function showFailure(failure) {
  keepingPlace(() => {
    byId("failure").hidden = !failure;
    byId("failure-text").textContent = failure?.message ?? "";
    byId("failure-detail").textContent = failure?.detail ?? "";
  });
}
