// Building elements. A string among the children is always text, and never markup.

export const byId = (id) => document.getElementById(id);

/** `kind` is a tag with optional classes, such as "span.badge.warn". */
export function el(kind, attributes, ...children) {
  const [tag, ...classes] = kind.split(".");
  return fill(document.createElement(tag), classes, attributes, children);
}

export function svg(kind, attributes, ...children) {
  const [tag, ...classes] = kind.split(".");
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  return fill(element, classes, attributes, children);
}

/** A sentence's parts, with each of our commands and flags that it has in backticks as code. */
export function prose(sentence) {
  const parts = sentence.split(/`((?:tailrace |--)[^`]*)`/);
  return parts.map((part, index) => (index % 2 ? el("code", {}, part) : part));
}

/** The entries of a `<dl>`, for each name that has a value. */
export function facts(values) {
  const entry = ([name, value]) => el("div", {}, el("dt", {}, name), el("dd", {}, value));
  return Object.entries(values)
    .filter(([, value]) => value)
    .map(entry);
}

function fill(element, classes, attributes, children) {
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.filter((child) => child != null && child !== false));
  return element;
}

/** Gives `parent` these children by touching only what differs, so focus and selection survive. */
export function patch(parent, ...children) {
  children.forEach((child, index) => {
    const fresh = typeof child === "string" ? new Text(child) : child;
    const old = parent.childNodes[index];
    if (!old) parent.append(fresh);
    else if (old.nodeName !== fresh.nodeName) old.replaceWith(fresh);
    else if (old instanceof Text) patchText(old, fresh);
    else if (!old.isEqualNode(fresh)) patchElement(old, fresh);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

function patchText(old, fresh) {
  if (old.data !== fresh.data) old.data = fresh.data;
}

function patchElement(old, fresh) {
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  patch(old, ...fresh.childNodes);
}
