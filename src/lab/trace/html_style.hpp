#pragma once

#include <string_view>

namespace verbena::trace {

/// Each row is a grid of time, lane and text. The lane's two borders are the lifelines.
inline constexpr std::string_view kHtmlStyle = R"css(
:root {
  color-scheme: light dark;
  --paper: #f7f6f3; --card: #fff; --ink: #23222a; --faint: #6d6b78; --rule: #dddae2;
  --violet: #6a4fc0; --amber: #9a5b00; --red: #bd2c38; --green: #2d8659;
  --mono: ui-monospace, "SF Mono", Menlo, Consolas, "DejaVu Sans Mono", monospace;
}
@media (prefers-color-scheme: dark) {
  :root {
    --paper: #16151a; --card: #1e1d24; --ink: #e5e3ec; --faint: #9794a4; --rule: #3a3845;
    --violet: #b3a0f5; --amber: #e8b15c; --red: #f5848c; --green: #6cc79a;
  }
}
.quiet { --severity: var(--faint); }
.plain { --severity: var(--ink); }
.management { --severity: var(--violet); }
.warning { --severity: var(--amber); }
.failure { --severity: var(--red); }
article.plain { --severity: var(--green); }
* { box-sizing: border-box; --tint: color-mix(in srgb, var(--severity) 10%, transparent); }

body {
  max-width: 74rem; margin: 0 auto; padding: 2.5rem 1.5rem 4rem; overflow-wrap: anywhere;
  background: var(--paper); color: var(--ink); font: 14px/1.5 system-ui, sans-serif;
}
p, h1, h2 { margin: 0; }
a { color: inherit; text-decoration: none; }
a:hover { text-decoration: underline; }
header { margin-bottom: 1.5rem; color: var(--faint); }
h1 { color: var(--ink); font-size: 1.5rem; font-weight: 600; }
.brand { color: var(--violet); font-family: var(--mono); }
.notice { margin: .6rem 0; padding: .6rem 1rem; border-radius: 8px; background: var(--tint); }

article, section { border: 1px solid var(--rule); border-radius: 8px; background: var(--card); }
article { margin: .6rem 0; padding: .8rem 1rem .8rem 2.2rem; color: var(--faint); }
h2 { color: var(--ink); font: 600 14px/1.6 var(--mono); }
h2::before {
  content: ""; float: left; width: 9px; height: 9px; margin: 7px 0 0 -1.2rem;
  border-radius: 50%; background: var(--severity);
}
.counts { color: var(--ink); }
.finding { max-width: 54rem; margin-top: .6rem; color: var(--ink); }
.finding a { display: block; color: var(--red); font-weight: 600; }

section { margin-top: 1.75rem; padding-bottom: 1rem; }
.row { display: grid; grid-template-columns: 7rem minmax(15rem, 25rem) minmax(8rem, 1fr); }
time { align-self: center; padding-right: 1rem; text-align: right; white-space: nowrap; }
time, .about { color: var(--faint); font: 12px/1.7 var(--mono); }
.about { align-self: center; padding: .2rem 1rem; }
.chip {
  display: inline-block; padding: 0 .45rem; border-radius: 4px;
  background: var(--tint); color: var(--severity);
}
.ends {
  position: sticky; top: 0; z-index: 1; padding: .6rem 0;
  border-bottom: 1px solid var(--rule); border-radius: 8px 8px 0 0; background: var(--card);
}
.ends > span { display: flex; justify-content: space-between; gap: 1rem; color: var(--faint); }
.ends span span + span { text-align: right; }
.ends b { display: block; color: var(--ink); font-family: var(--mono); }

.lane {
  position: relative; border: solid var(--rule); border-width: 0 2px;
  color: var(--severity); font-size: 13px; text-align: center;
}
.arrow { display: grid; align-content: center; min-height: 38px; padding-bottom: 14px; }
.arrow::before, .arrow::after { content: ""; position: absolute; top: calc(50% + 5px); }
.arrow::before { left: 0; right: 0; border-top: 1px solid; }
.arrow::after { margin-top: -3.5px; border: 4px solid transparent; }
.right::after { right: 0; border-left: 9px solid; border-right: 0; }
.left::after { left: 0; border-right: 9px solid; border-left: 0; }
.lost::before { border-top-style: dashed; }
.lost::after { content: "\d7"; margin-top: -11px; border: 0; font: 20px/22px var(--mono); }
.lost.right::before { right: calc(14% + 14px); }
.lost.right::after { right: 14%; }
.lost.left::before { left: calc(14% + 14px); }
.lost.left::after { left: 14%; }
.interlude { background: var(--tint); }
.interlude .lane {
  padding: .7rem 1.25rem; border-style: dotted; border-color: var(--severity); text-wrap: balance;
}

summary { position: relative; cursor: pointer; list-style: none; }
summary::-webkit-details-marker { display: none; }
summary::before {
  content: ""; position: absolute; left: .8rem; top: calc(50% - 3px); width: 5px; height: 5px;
  border: solid var(--faint); border-width: 0 1px 1px 0; rotate: -45deg;
}
[open] > summary::before { rotate: 45deg; }
summary:hover, details[open] { background: color-mix(in srgb, var(--violet) 6%, transparent); }
details > div .lane { min-height: 30px; font-size: 11.5px; }
details > .plain:not(summary) { --severity: var(--faint); }
:target { outline: 2px solid var(--violet); outline-offset: -2px; scroll-margin-top: 40vh; }
section:target { outline: 0; scroll-margin-top: 1rem; }

@media (max-width: 46rem) {
  body { padding: 1.5rem .5rem; }
  .row { grid-template-columns: 6rem 1fr; padding-right: .75rem; }
  .about {
    grid-column: 2; margin-top: -5px; padding: 0 .5rem .9rem;
    border: solid var(--rule); border-width: 0 2px; text-align: center;
  }
  summary::before { top: 16px; }
}
)css";

}  // namespace verbena::trace
