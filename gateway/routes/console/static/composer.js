// The message being written: its text, and its images.

import { byId, el } from "./dom.js";

const box = byId("message");
let images = []; // Of `{name, url}`.

export const draft = () => ({ text: box.value, images });

export function setDraft({ text = "", images: attached = [] }) {
  box.value = text;
  showImages(attached);
}

/** A list of the draft's one message, or an empty one. */
export function asMessages({ text, images }) {
  if (!images.length) return text.trim() ? [{ role: "user", content: text }] : [];
  const content = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  if (text.trim()) content.push({ type: "text", text });
  return [{ role: "user", content }];
}

export const thumbnail = ({ name, url }) => el("img", { src: url, alt: name });

function showImages(attached) {
  images = attached;
  byId("images").replaceChildren(...images.map(removable));
  box.dispatchEvent(new Event("input", { bubbles: true }));
}

function removable(image) {
  const remove = el("button", { type: "button", "aria-label": `Remove ${image.name}` }, "×");
  remove.addEventListener("click", ({ detail: clicks }) => {
    // By the second click of a double one, the next image has moved under the pointer.
    if (clicks < 2) showImages(images.filter((other) => other !== image));
    box.focus();
  });
  return el("li", {}, thumbnail(image), remove);
}

async function attach(files) {
  byId("problem").textContent = "";
  for (const file of files) {
    const url = file.type.startsWith("image/") && (await dataUrl(file));
    if (url) showImages([...images, { name: file.name, url }]);
    else byId("problem").textContent = `${file.name} cannot be read as an image.`;
  }
}

function dataUrl(file) {
  return new Promise((resolve) => {
    const reader = new FileReader();
    reader.addEventListener("loadend", () => resolve(reader.result));
    reader.readAsDataURL(file);
  });
}

function takeFiles(event) {
  const { files, types } = event.clipboardData ?? event.dataTransfer;
  // Spreadsheets and word processors copy an image of the text along with it.
  const hasText = types.includes("text/html") && types.includes("text/plain");
  if (!files.length || (hasText && event.type === "paste")) return;
  event.preventDefault();
  attach([...files]);
}

box.addEventListener("paste", takeFiles);
// The browser would open a file that misses the box.
byId("playground").addEventListener("drop", takeFiles);
byId("playground").addEventListener("dragover", (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
});
byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({ target }) => {
  attach([...target.files]);
  target.value = ""; // Or choosing the same file again would not count as a change.
});
