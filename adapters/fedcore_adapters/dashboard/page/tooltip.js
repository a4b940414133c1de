// One tooltip. An element's `tip` is a function from a place across it, 0 to 1, to the text.
// The page remembers how to find the tip and not its text, so it stays true as the run goes on.

let findTip = null;

function showTip(find) {
  findTip = find;
  drawTip();
}

function drawTip() {
  const tip = document.getElementById("tip");
  const { x, y, text } = findTip?.() ?? {};
  tip.hidden = !text;
  if (!text) return;
  render(tip, [text]);
  tip.style.left = "0";
  const room = document.documentElement.clientWidth - tip.offsetWidth - 8;
  const above = y - tip.offsetHeight - 18; // A finger hides what is below it.
  Object.assign(tip.style, {
    left: `${Math.max(Math.min(x + 12, room), 0)}px`,
    top: `${above > 0 ? above : y + 18}px`,
  });
}

function across(node, x) {
  const { left, width } = node.getBoundingClientRect();
  return (x - left) / width;
}

function followPointer({ clientX: x, clientY: y }) {
  showTip(() => {
    const node = document.elementsFromPoint(x, y).find((each) => each.tip || each.id === "controls");
    return { x, y, text: node?.tip?.(across(node, x)) };
  });
}

addEventListener("pointermove", followPointer);
addEventListener("pointerdown", followPointer);
addEventListener("scroll", drawTip, true);
addEventListener("pointercancel", () => showTip(null)); // A touch turned out to be a scroll.
addEventListener("keydown", ({ key }) => ["Escape", "Tab"].includes(key) && showTip(null));
// A finger that lifts has left too, but its tip stays until the next touch.
document.documentElement.onpointerleave = ({ pointerType }) => pointerType === "touch" || showTip(null);
