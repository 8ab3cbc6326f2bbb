// The message being written: its text, and its pictures.

import { byId, el } from "./dom.js";

const box = byId("message");
let pictures = []; // Of `{name, url}`.

export const draft = () => ({ text: box.value, pictures });

export function setDraft({ text = "", pictures: attached = [] }) {
  box.value = text;
  showPictures(attached);
}

/** A list of the draft's one message, or an empty one. */
export function asMessages({ text, pictures }) {
  if (!pictures.length) return text.trim() ? [{ role: "user", content: text }] : [];
  const content = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  if (text.trim()) content.push({ type: "text", text });
  return [{ role: "user", content }];
}

export const thumbnail = ({ name, url }) => el("img", { src: url, alt: name });

function showPictures(attached) {
  pictures = attached;
  byId("pictures").replaceChildren(...pictures.map(removable));
  box.dispatchEvent(new Event("input", { bubbles: true }));
}

function removable(picture) {
  const remove = el("button", { type: "button", "aria-label": `Remove ${picture.name}` }, "×");
  remove.addEventListener("click", ({ detail: clicks }) => {
    // By the second click of a double one, the next picture has moved under the pointer.
    if (clicks < 2) showPictures(pictures.filter((other) => other !== picture));
    box.focus();
  });
  return el("li", {}, thumbnail(picture), remove);
}

async function attach(files) {
  byId("problem").textContent = "";
  for (const file of files) {
    const url = file.type.startsWith("image/") && (await dataUrl(file));
    if (url) showPictures([...pictures, { name: file.name, url }]);
    else byId("problem").textContent = `${file.name} cannot be read as a picture.`;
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
