"""The page's script: values under the pointer, and reloading during a run. Both are extras."""

SCRIPT = """
const make = (name, className, text = "") =>
  Object.assign(document.createElement(name), {className, textContent: text});

for (const plot of document.querySelectorAll(".plot")) {
  const {along, last, unit, curves} = JSON.parse(plot.dataset.readout);
  const cursor = make("div", "cursor"), tip = make("div", "tip");
  const digits = {maximumFractionDigits: along === "step" ? 0 : 1};
  const show = event => {
    const box = plot.getBoundingClientRect();
    const part = Math.min(Math.max((event.clientX - box.left) / box.width, 0), 1);
    const off = x => Math.abs(x - part * last);
    const mark = event.target.closest(".mark");
    const rows = curves.map(([name, colour, xs, ys]) => {
      const i = xs.reduce((best, x, j) => (off(x) < off(xs[best]) ? j : best), 0);
      const row = make("div", "");
      row.append(make("i", `swatch ${colour}`), make("b", "", ys[i] + unit), ` ${name} `);
      row.append(make("small", "", `${along} ${xs[i].toLocaleString("en", digits)}`));
      return row;
    });
    tip.replaceChildren(...(mark ? [mark.querySelector("title").textContent] : rows));
    plot.append(cursor, tip);
    const x = part * box.width, width = tip.offsetWidth;
    cursor.style.left = `${x}px`;
    tip.style.left = `${Math.max(part > 0.5 ? x - width - 12 : Math.min(x + 12, box.width - width),
      8 - box.left)}px`;
  };
  plot.addEventListener("pointermove", show);
  plot.addEventListener("pointerdown", show);
  plot.addEventListener("pointerleave", () => (cursor.remove(), tip.remove()));
}

if ("reloads" in document.body.dataset) {
  const unfolded = () => document.querySelectorAll("details[open]").length, atFirst = unfolded();
  setInterval(() => {
    const listening = [...document.querySelectorAll("audio")].some(audio => !audio.paused);
    const reading = document.querySelector(".tip") || String(getSelection());
    if (!listening && !reading && unfolded() <= atFirst) location.reload();
  }, 30000);
}
"""
