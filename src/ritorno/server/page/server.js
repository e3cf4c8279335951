// Requests to the server, and elements whose content is always text.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

export async function request(path, options = {}) {
  const key = byId("key").value;
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) byId("key-field").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}
