// Shows a chart's values under the pointer, and reloads the page during a run.
// Both are extras: the report is complete without this script.

const RELOAD_EVERY_MS = 30000;
const TIP_GAP_PX = 12;
const WINDOW_MARGIN_PX = 8;

// Text from the run is only ever set as textContent, so that it cannot become markup.
function element(name, className, text = "") {
  const result = document.createElement(name);
  result.className = className;
  result.textContent = text;
  return result;
}

function nearestIndex(values, target) {
  let nearest = 0;
  values.forEach((value, index) => {
    if (Math.abs(value - target) < Math.abs(values[nearest] - target)) nearest = index;
  });
  return nearest;
}

// One line of the tip: the point of a curve that is nearest to x.
function tipRow(readout, curve, x) {
  const index = nearestIndex(curve.x, x);
  const digits = {maximumFractionDigits: readout.x_name === "step" ? 0 : 1};
  const place = `${readout.x_name} ${curve.x[index].toLocaleString("en", digits)}`;
  const row = element("div", "");
  row.append(
    element("i", `swatch ${curve.colour}`),
    element("b", "", curve.y[index] + readout.unit),
    ` ${curve.name} `,
    element("small", "", place),
  );
  return row;
}

// The tip goes on the side of the cursor that has more room, and stays inside the window.
function tipLeft(cursorLeft, tipWidth, plotBox) {
  const left = cursorLeft > plotBox.width / 2
    ? cursorLeft - tipWidth - TIP_GAP_PX
    : Math.min(cursorLeft + TIP_GAP_PX, plotBox.width - tipWidth);
  return Math.max(left, WINDOW_MARGIN_PX - plotBox.left);
}

function addReadout(plot) {
  const readout = JSON.parse(plot.dataset.readout);
  const cursor = element("div", "cursor");
  const tip = element("div", "tip");

  function show(event) {
    const box = plot.getBoundingClientRect();
    const cursorLeft = Math.min(Math.max(event.clientX - box.left, 0), box.width);
    const mark = event.target.closest(".mark");
    if (mark) {
      tip.replaceChildren(mark.querySelector("title").textContent);
    } else {
      const x = readout.x_max * cursorLeft / box.width;
      tip.replaceChildren(...readout.curves.map(curve => tipRow(readout, curve, x)));
    }
    plot.append(cursor, tip);
    cursor.style.left = `${cursorLeft}px`;
    tip.style.left = `${tipLeft(cursorLeft, tip.offsetWidth, box)}px`;
  }

  function hide() {
    cursor.remove();
    tip.remove();
  }

  plot.addEventListener("pointermove", show);
  plot.addEventListener("pointerdown", show);
  plot.addEventListener("pointerleave", hide);
}

// Reloading would interrupt a reader who listens, points, selects or has unfolded something.
function reloadWhenIdle() {
  const countUnfolded = () => document.querySelectorAll("details[open]").length;
  const unfoldedAtFirst = countUnfolded();
  setInterval(() => {
    const isListening = [...document.querySelectorAll("audio")].some(audio => !audio.paused);
    const isReading = document.querySelector(".tip") || String(getSelection());
    const hasUnfolded = countUnfolded() > unfoldedAtFirst;
    if (!isListening && !isReading && !hasUnfolded) location.reload();
  }, RELOAD_EVERY_MS);
}

document.querySelectorAll(".plot").forEach(addReadout);
if ("reloads" in document.body.dataset) reloadWhenIdle();
