// Reading server-sent events. EventSource cannot send a key or a body, and hides comments.

const LONGEST_SILENCE = 30_000; // The gateway pings every 10 s, so this is a dead connection.

/** Yields `{data, id, worker}` for each whole event, until the connection ends. */
export async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const hangUp = () => reader.cancel().catch(() => {});
  let rest = "";
  let event = {};
  try {
    for (;;) {
      const watchdog = setTimeout(hangUp, LONGEST_SILENCE);
      const { value, done } = await reader.read().finally(() => clearTimeout(watchdog));
      if (done) return;
      const lines = (rest + value).split("\n");
      rest = lines.pop();
      for (const line of lines) {
        if (line.startsWith("data: ")) event.data = line.slice("data: ".length);
        else if (line.startsWith("id: ")) event.id = line.slice("id: ".length);
        else if (line.startsWith(": worker ")) event.worker = line.slice(": worker ".length);
        else if (!line && event.data) {
          yield event;
          event = {};
        }
      }
    }
  } finally {
    hangUp();
  }
}
