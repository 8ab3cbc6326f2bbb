// Values that last for as long as the tab is open, and so through a reload.

// Deployments behind different prefixes of one host must not be sent each other's keys.
const slot = (name) => `tailrace ${name} ${location.pathname}`;

export const recall = (name) => stored((storage) => storage.getItem(slot(name))) ?? "";

export function remember(name, text) {
  stored((storage) => (text ? storage.setItem(slot(name), text) : storage.removeItem(slot(name))));
}

function stored(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null; // Storage is blocked, so nothing outlives a reload.
  }
}
