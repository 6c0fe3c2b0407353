"""The page's style sheet. It follows the reader's light or dark setting, and uses their fonts."""

STYLE = """
:root {
  color-scheme: light dark;
  --page: #f6f6f3; --card: #fff; --edge: #e2e2dd; --rule: #eeeeea; --ink: #1b1d21; --dim: #646973;
  --good: #16774a; --warn: #a15c00; --bad: #c22f2f; --live: #2563d4; --calm: #646973;
  --c0: #2a6adf; --c1: #e0701a; --c2: #15967d; --c3: #c53d8b;
  --c4: #b59400; --c5: #7a56d6; --c6: #1b9cc4; --c7: #8b9099;
}
@media screen and (prefers-color-scheme: dark) {
  :root {
    --page: #111317; --card: #1a1d23; --edge: #2c3038; --rule: #24282f; --ink: #e8e9ec;
    --dim: #9aa1ad; --good: #56cc92; --warn: #eab052; --bad: #ff7b76; --live: #74a5ff;
    --calm: #9aa1ad; --c0: #6a9fff; --c1: #ffa057; --c2: #3fcfb0; --c3: #f07cbd;
    --c4: #e0c341; --c5: #a98df5; --c6: #5cc8ea; --c7: #7c838f;
  }
}
.c0 { --c: var(--c0) } .c1 { --c: var(--c1) } .c2 { --c: var(--c2) } .c3 { --c: var(--c3) }
.c4 { --c: var(--c4) } .c5 { --c: var(--c5) } .c6 { --c: var(--c6) } .c7 { --c: var(--c7) }
.good { --c: var(--good) } .warn { --c: var(--warn) } .bad { --c: var(--bad) }
.live { --c: var(--live) } .calm { --c: var(--calm) }

* { box-sizing: border-box; margin: 0; min-width: 0 }
html { scroll-padding-top: 60px; -webkit-text-size-adjust: 100% }
body {
  background: var(--page); color: var(--ink); overflow-wrap: anywhere;
  font: 15px/1.5 Inter, system-ui, -apple-system, "Segoe UI", Roboto, sans-serif;
}
code, pre { font: 13px/1.5 ui-monospace, "SF Mono", Menlo, Consolas, monospace }
code, .about b, .run, del, ins { unicode-bidi: isolate }
pre { white-space: pre-wrap; background: var(--page); border-radius: 6px; padding: 10px 12px }
pre + pre { margin-top: 8px }
b { font-weight: 600 }
small, .note, dt, th, footer { color: var(--dim); font-size: 13px; font-weight: 400 }
.note { margin-top: 10px }

main, nav div { max-width: 1120px; margin: auto; padding: 0 24px }
nav { position: sticky; top: 0; z-index: 2; background: var(--page) }
nav { border-bottom: 1px solid var(--edge) }
nav div { display: flex; gap: 20px; overflow-x: auto; scrollbar-width: none }
nav a { flex: none; padding: 11px 0; color: var(--dim); font-size: 14px; text-decoration: none }
nav a:hover, nav .brand { color: var(--ink) }
nav .brand { margin-right: auto; font-weight: 700 }
header { padding-top: 36px }
footer { padding: 40px 0 }
h1 { margin-top: 10px; font-size: clamp(24px, 4vw, 34px); line-height: 1.2; font-weight: 650 }
h1, h2, .tiles dd { letter-spacing: -0.02em }
h2 { margin: 44px 0 14px; font-size: 20px; font-weight: 650 }
h3, summary { font-size: 14px; font-weight: 600 }
h3, details[open] > summary { margin-bottom: 10px }
h3 small { margin-left: 4px }
summary { cursor: pointer }
.about, .one > h3 { display: flex; flex-wrap: wrap; gap: 4px 12px; align-items: center }
.about > span:not(.badge), .standing, .one > p { color: var(--dim) }
.standing { margin: 8px 0 26px; font-size: 16px }
.badge { padding: 2px 10px; border-radius: 99px; font-size: 12.5px; font-weight: 600 }
.badge, .error { color: var(--c); background: color-mix(in srgb, var(--c) 13%, transparent) }

.card { padding: 16px 18px; border: 1px solid var(--edge); border-radius: 10px }
.card { background: var(--card); break-inside: avoid }
.card.grave { border-color: var(--bad) }
.grid, .answers { display: flex; flex-wrap: wrap; gap: 14px }
.grid > * { flex: 1 1 400px }
.grid > .wide { flex-basis: 100% }
.answers > * { flex: 1 1 290px }
.answers ul { padding: 0; list-style: none; font-size: 14px }
.answers li + li { margin-top: 8px }
.toned li { display: flex; gap: 9px }
.toned li::before { content: ""; flex: none; width: 8px; height: 8px; margin-top: 7px }
.toned li::before { border-radius: 50%; background: var(--c) }
.more { margin-top: 12px }
.more > summary { color: var(--dim); font-weight: 500 }
.one + .one { margin-top: 28px }
.one > h3 { margin: 0; font-size: 16px }
.one > p { margin: 2px 0 10px }

.tiles, .facts { display: flex; flex-wrap: wrap; gap: 14px 48px }
.tiles { margin-bottom: 26px }
.tiles dd { font-size: 26px; line-height: 1.25; font-weight: 600 }
.tiles small { letter-spacing: 0 }
.pairs div { display: grid; grid-template-columns: 11em 1fr; gap: 12px; align-items: baseline }
.pairs div { padding: 4px 0; font-size: 14px }

.scrolls { overflow-x: auto }
table { width: 100%; border-collapse: collapse; font-size: 14px; white-space: nowrap }
th, td { padding: 7px 18px 7px 0; text-align: left; vertical-align: baseline }
th:last-child, td:last-child { padding-right: 0 }
td, .pairs div + div, .utterance { border-top: 1px solid var(--rule) }
td, .plot { font-variant-numeric: tabular-nums }
.figures :is(th, td):not(:first-child) { text-align: right }
.figures td { padding-block: 4px }
.prose td:last-child, .prose code, .even td + td { white-space: normal }
.prose td:last-child { width: 70%; min-width: 14em }
.prose code { display: block; min-width: 9em }
.prose.even td + td { width: auto; min-width: 9em }
.bars td:last-child { width: 65%; min-width: 5em; vertical-align: middle }
.bar { display: flex; height: 16px; border-radius: 4px; overflow: hidden }
.card > .bar { margin: 14px 0 8px }
.bar i, .swatch { background: var(--c) }
.swatch { display: inline-block; width: 10px; height: 10px; margin-right: 7px; border-radius: 3px }
.swatch.dashed { background: none; border: 2px dotted var(--c) }
.run { color: var(--ink); font-weight: 600 }
.legend { display: flex; flex-wrap: wrap; gap: 2px 16px; margin-top: 6px }
.legend { color: var(--dim); font-size: 13px; font-weight: 400 }
.legend b, .kind b { margin-right: 6px; color: var(--c) }

figure.card { display: flex; flex-direction: column }
.plot { position: relative; flex: 1 0 170px; margin: 12px 10px 26px 46px; touch-action: pan-y }
.wide .plot { flex-basis: 280px }
.plot > svg { position: absolute; width: 100%; height: 100% }
svg { overflow: visible }
svg text { fill: var(--dim); font-size: 11.5px }
svg path { vector-effect: non-scaling-stroke; stroke: var(--c); stroke-linejoin: round }
svg circle { fill: var(--c); stroke: var(--card) }
svg path, svg circle { pointer-events: none }
.rule { stroke: var(--rule) }
.base { stroke: var(--edge) }
.line { fill: none; stroke-width: 1.8 }
.line.dashed { stroke-dasharray: 5 3 }
.band { fill: var(--c); opacity: 0.24 }
.mark text { fill: var(--c); font-weight: 700; cursor: default }
.mark line { stroke: var(--c); stroke-dasharray: 2 3; opacity: 0.6 }
.cursor, .tip { position: absolute; top: 0; pointer-events: none }
.cursor { height: 100%; border-left: 1px solid var(--dim) }
.tip { z-index: 1; width: max-content; max-width: min(340px, 80vw); padding: 6px 10px }
.tip { border: 1px solid var(--edge); border-radius: 6px; background: var(--card) }
.tip { font-size: 13px; box-shadow: 0 4px 14px #0002 }

.transcripts h3, .utterance .note { display: flex; justify-content: space-between; gap: 4px 16px }
.transcripts h3 { flex-wrap: wrap }
.transcripts h3 .words { font-size: 12px; font-weight: 400 }
.utterance { padding: 9px 0 12px }
.utterance .note { margin: 0 0 4px }
.utterance .note span { flex: none }
.words { display: flex; flex-wrap: wrap; gap: 6px; align-items: flex-start }
.error { display: grid; padding: 0 6px; border-radius: 5px; text-align: center }
.error * { text-decoration: none }
.error :empty::before { content: "\\2013" }
.error del { color: var(--ink) }
.error ins { border-top: 1px solid var(--card); font-weight: 600 }
.media { display: flex; flex-wrap: wrap; gap: 16px 24px; align-items: flex-start }
.media img { max-width: 100%; border-radius: 6px; background: #fff }
.media > div { flex: 1 1 260px; color: var(--dim); font-size: 13px }
audio { display: block; width: 100%; max-width: 480px; margin: 4px 0 12px }

@media (max-width: 600px) {
  main, nav div { padding: 0 14px }
  header { padding-top: 22px }
  nav div { gap: 14px }
  .standing { font-size: 15px }
  .card { padding: 14px }
  .tiles, .facts { display: grid; grid-template-columns: 1fr 1fr; gap: 12px }
  .tiles dd { font-size: 22px }
  .wide .plot { flex-basis: 210px }
  .pairs div { grid-template-columns: 9em 1fr }
  .prose:not(.even) thead { display: none }
  .prose:not(.even) tr { display: flex; flex-wrap: wrap; justify-content: space-between }
  .prose:not(.even) tr { padding: 7px 0; border-top: 1px solid var(--rule) }
  .prose:not(.even) td { padding: 0; border: 0 }
  .prose:not(.even) td:last-child { width: 100% }
}
@media print { nav { display: none } }
"""
