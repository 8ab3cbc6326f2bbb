// Keeping the end of a growing pane in view, unless its reader has scrolled up.

const NEAR_THE_END = 32; // Pixels.

/** Returns a function that goes back to the end. */
export function followEnd(pane, content) {
  let isFollowing = true;
  let lastTop = 0;

  function toEnd() {
    isFollowing = true;
    pane.scrollTop = pane.scrollHeight;
  }

  pane.addEventListener("scroll", () => {
    const { scrollTop, scrollHeight, clientHeight } = pane;
    if (scrollHeight - scrollTop - clientHeight < NEAR_THE_END) isFollowing = true;
    else if (scrollTop < lastTop) isFollowing = false;
    lastTop = scrollTop;
  });
  const sizes = new ResizeObserver(() => isFollowing && toEnd());
  sizes.observe(pane);
  sizes.observe(content);
  return toEnd;
}
