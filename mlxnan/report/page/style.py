"""The style sheets. Each rule of the report's own applies only inside `.mlxnan`."""

import re

_LIGHT = """
color-scheme: light; --paper: #fff; --ink: #1c2128; --dim: #5c6570; --rule: #d8dde3;
--well: #f5f7f9; --blank: #e4e8ed; --nan: #c9252d; --inf: #b95800; --good: #1a7a3c;
--activation: #2a6fd6; --gradient: #12998a; --low: #7a55c7;
"""
_DARK = """
color-scheme: dark; --paper: #14171c; --ink: #e4e8ed; --dim: #9aa4b0; --rule: #333a44;
--well: #1c2128; --blank: #2d343e; --nan: #ff7b7b; --inf: #f0b04a; --good: #5bcc82;
--activation: #6aa7ff; --gradient: #3cc9b8; --low: #b395f5;
"""
_TONES = ("nan", "inf", "good", "activation", "gradient", "low", "blank")

# `&` is the report's root. The first rule undoes what a notebook's own rules would do to us.
_RULES = """
& :where(:not(svg, svg *)) { all: revert; box-sizing: border-box }
& {
  --mono: ui-monospace, "SF Mono", Menlo, Consolas, "DejaVu Sans Mono", monospace;
  display: block; box-sizing: border-box; width: 100%; padding: 20px 16px;
  container-type: inline-size; background: var(--paper); color: var(--ink); text-align: left;
  font: 14px/1.5 system-ui, sans-serif; white-space: normal; overflow-wrap: anywhere
}
& .body { max-width: 890px; margin: auto }
& :is(h1, h2, p, dl, dd, ol, ul, figure) { margin: 0; padding: 0; list-style: none }
& h1 { font-size: 21px; line-height: 1.3; font-weight: 650; margin: 8px 0 18px }
& h2 { font-size: 14px; font-weight: 650; margin: 22px 0 10px; padding-top: 12px;
  border-top: 1px solid var(--rule) }
& code, & .code, & .columns { font: 12.5px/1.6 var(--mono); background: none; color: inherit;
  padding: 0; white-space: pre-wrap }
& small { font-size: 12px; color: var(--dim) }
& .dim, & code.dim { color: var(--dim) }
& svg { max-width: 100%; overflow: visible }
& svg.wide { display: block; width: 100% }
& svg text { font: 11px system-ui, sans-serif; fill: var(--dim) }
& :is(rect, circle) { fill: var(--tone) }
& details { margin-top: 8px }
& summary { cursor: pointer; color: var(--dim); font-size: 13px }
& .finite { --tone: var(--dim) }
& .badge { padding: 1px 8px; border-radius: 10px; background: var(--tone); color: var(--paper);
  font-size: 12px; font-weight: 650; white-space: nowrap }
& .top p, & .card header { display: flex; flex-wrap: wrap; gap: 2px 10px; align-items: baseline }

& .card { margin: 12px 0; padding: 10px 12px; border: 1px solid var(--rule); border-radius: 8px }
& .card header .where { margin-right: auto }
& .card header .dim { font-size: 12.5px }
& .card > p { margin-top: 8px }
& .card > details { margin-top: 2px }
& .finding { color: var(--tone); font-weight: 600 }
& .source { margin-top: 8px; padding: 6px 0; border-radius: 6px; background: var(--well) }
& .line { display: flex; align-items: baseline; color: var(--dim) }
& .number { flex: none; min-width: 44px; padding: 0 12px 0 6px; text-align: right;
  font: 12px/20px var(--mono); user-select: none }
& .here { color: var(--ink); background: color-mix(in srgb, var(--tone) 12%, var(--paper)) }
& mark { background: none; color: inherit; font-weight: 700; text-underline-offset: 4px;
  text-decoration: underline var(--tone) 2px; text-decoration-skip-ink: none }
& .stack li { margin: 4px 0 0 14px }
& .stack li > code { display: block; padding-left: 16px }

& dl { display: grid; grid-template-columns: 72px minmax(0, 1fr); gap: 6px 8px; margin-top: 16px }
& dt { font-weight: 650; float: none; width: auto }
& dd { overflow-x: auto; float: none; width: auto }
& .columns { white-space: pre }

& .path { display: flex; flex-wrap: wrap; row-gap: 8px }
& .path li { display: flex; align-items: center; max-width: 100% }
& .edge { flex: none; fill: none; stroke: var(--dim); stroke-width: 1.5 }
& .node { align-self: stretch; display: grid; align-content: center; max-width: 260px;
  padding: 4px 10px; border: 1px solid var(--tone); border-radius: 7px; line-height: 1.35 }
& .node .badge { margin-left: 8px }
& .turn, & .end { background: color-mix(in srgb, var(--tone) 12%, var(--paper)) }
& .turn code, & .end code { font-weight: 700 }
& .many { border-style: dashed }

& .fix { display: grid; grid-template-columns: 1fr 1fr; gap: 0 16px; padding: 2px 0 }
& .fix b { color: var(--tone); font-weight: 500 }
& .fix .typed { grid-column: 1 / -1; overflow-wrap: anywhere }
& .fix.good b { font-weight: 650 }

& .bars { display: grid; grid-template-columns: fit-content(42%) minmax(0, 1fr) auto;
  column-gap: 12px; align-items: center; margin-top: 8px }
& .bar { display: contents }
& .bar svg { display: block; width: 100% }
& .bars.both { grid-template-columns: fit-content(42%) minmax(0, 1fr) auto auto }
& .value { text-align: right; white-space: nowrap }
& code.over { color: var(--inf); font-weight: 700 }
& .overview { padding-left: 38px }
& .stem { opacity: .18 }
& line { stroke: var(--tone) }
& .grid { --tone: var(--blank) }
& .limit { stroke-width: 1.5 }
& .half { --tone: var(--inf); stroke-dasharray: 5 3 }
& .limit.wide { --tone: var(--ink) }
& .legend { display: flex; flex-wrap: wrap; gap: 2px 16px; margin-top: 6px; font-size: 12px;
  color: var(--dim) }
& .legend i { display: inline-block; width: 10px; height: 10px; margin-right: 6px;
  border-radius: 3px; background: var(--tone); vertical-align: -1px }
& .legend i.limit { width: 14px; height: 0; border-radius: 0; border-top: 2px solid var(--tone);
  background: none; vertical-align: 3px }
& .legend i.half { border-top-style: dashed }
& .legend i.marked { border: 2px solid var(--ink); background: none }

& .maps, & .history { display: grid; gap: 14px 24px;
  grid-template-columns: repeat(auto-fit, minmax(min(200px, 100%), 1fr)) }
& figure { display: grid; grid-row: span 3; grid-template-rows: subgrid; gap: 0; min-width: 0 }
& .history { margin-top: 10px }
& figure > :is(svg, small), & figcaption > * { display: block }
& figure > svg { margin: 6px 0 4px }
& .maps rect { shape-rendering: crispEdges }
& .some { opacity: .55 }
& .gaps, & rect.marked, & polyline { fill: none; vector-effect: non-scaling-stroke }
& .gaps { stroke: var(--paper) }
& rect.marked { stroke: var(--ink); stroke-width: 2 }
& polyline { stroke: var(--tone); stroke-width: 1.8; stroke-linejoin: round }
& .history figure > svg { background: var(--well) }
& .ends { display: flex; justify-content: space-between }

& .kernel { margin-top: 8px; padding: 6px 0; border-radius: 6px; background: var(--well) }
& .kernel > p { padding: 0 10px }
& .part { display: inline-block; font-weight: 700 }
& .held { display: grid; grid-template-columns: 3fr 7fr 3fr; gap: 0 14px; padding: 0 10px;
  align-items: baseline }
"""
_WIDE = """
& .two { max-width: 1600px; display: grid; grid-template-columns: repeat(2, minmax(0, 1fr));
  column-gap: 40px }
& .two .top { grid-column: 1 / -1 }
& .two > div > :first-child, & .two > div > :first-child > h2 { margin-top: 0 }
"""
_NARROW = """
& h1 { font-size: 18px }
& dl, & .fix, & .held { grid-template-columns: minmax(0, 1fr); gap: 0 }
& dd, & .fix, & .held { margin-bottom: 6px }
& .bars { grid-template-columns: minmax(0, 1fr) auto }
& .bars.both { grid-template-columns: minmax(0, 1fr) auto auto }
& .bar > :first-child { grid-column: 1 / -1 }
& .bar code { line-height: 1.2; margin-top: 2px }
"""

_SHEET = (
    f"& {{{_LIGHT}}} @media (prefers-color-scheme: dark) {{ & {{{_DARK}}} }}"
    # JupyterLab and VS Code have a theme of their own, whatever the system's is.
    f':is([data-jp-theme-light="true"], .vscode-light) & {{{_LIGHT}}}'
    f':is([data-jp-theme-light="false"], .vscode-dark) & {{{_DARK}}}'
    + _RULES
    + "".join(f"& .{tone} {{ --tone: var(--{tone}) }}" for tone in _TONES)
    + f"@container (min-width: 1340px) {{{_WIDE}}}"
    + f"@container (max-width: 560px) {{{_NARROW}}}"
)

REPORT = re.sub(r"\s+", " ", _SHEET).replace("&", ".mlxnan")
PAGE = (
    ":root { color-scheme: light dark } body { margin: 0; background: #fff }"
    "@media (prefers-color-scheme: dark) { body { background: #14171c } }"
)
