import { useEffect, useRef, useState } from "react";
import uPlot from "uplot";
import { type Reading, useReadings, WINDOW } from "../api/throughput";
import { duration, rate, shortRate, timeOfDay } from "../lib/format";
import { theme } from "../lib/theme";

export const MOST_LINES = 6;

const LEAST_TOP = 1e7; // so that an idle tunnel's probes do not look like load

export type Line = { label: string; at: (reading: Reading) => number | null | undefined };
export type Level = { label: "Guaranteed" | "Limit"; rate: number };
type Props = { label: string; height: number; lines: Line[]; levels?: Level[] };

/** A new chart starts narrow, so that its first seconds are not lost in a corner. */
const span = (seconds: number) => [20, 60].find((each) => each >= seconds) ?? WINDOW;

function options(element: HTMLElement, lines: number, levels: string[], onHover: (index?: number) => void) {
  // A canvas cannot read CSS variables, so the browser resolves them on the element.
  const colour = (name: string) => {
    element.style.color = `var(--${name})`;
    return getComputedStyle(element).color;
  };
  const axis = { stroke: colour("muted"), font: "11px Inter, sans-serif", ticks: { show: false } };
  const ago = (plot: uPlot, time: number) => (plot.scales.x?.max ?? time) - time;
  const strokes = Array.from({ length: lines }, (_, index) => colour(`line-${index}`));
  return {
    width: element.clientWidth,
    height: element.clientHeight,
    padding: [10, 14, 0, 0],
    legend: { show: false },
    cursor: { y: false, drag: { x: false, y: false }, points: { show: false } },
    hooks: { setCursor: [(plot) => onHover(plot.cursor.idx ?? undefined)] },
    scales: {
      x: { time: false, range: (plot, _, latest) => [latest - span(latest - (plot.data[0]?.[1] ?? latest)), latest] },
      y: { range: (_, __, most) => [0, Math.max(LEAST_TOP, (most ?? 0) * 1.1)] },
    },
    axes: [
      {
        ...axis,
        size: 28,
        grid: { show: false },
        splits: (_, __, first, latest) => [4, 3, 2, 1, 0].map((step) => latest - (step * (latest - first)) / 4),
        values: (plot, times) => times.map((time) => (ago(plot, time) ? `−${duration(ago(plot, time))}` : "now")),
      },
      {
        ...axis,
        size: 46,
        space: 26,
        grid: { stroke: colour("border"), width: 1 },
        values: (_, rates) => rates.map(shortRate),
      },
    ],
    series: [
      {},
      ...strokes.map((stroke) => ({ stroke, width: 2, fill: stroke.replace(")", ", 0.1)"), points: { show: false } })),
      ...levels.map((level) => ({ stroke: colour(level), width: 1.5, dash: [6, 5], points: { show: false } })),
    ],
  } satisfies uPlot.Options;
}

/** The last minutes of some rates, against levels that do not move. */
export function RateChart({ label, height, lines, levels = [] }: Props) {
  const readings = useReadings();
  const element = useRef<HTMLDivElement>(null);
  const [plot, setPlot] = useState<uPlot>();
  const [hovered, setHovered] = useState<number>();
  const levelNames = levels.map((each) => each.label.toLowerCase()).join(" ");
  const colours = theme.useValue();

  // biome-ignore lint/correctness/useExhaustiveDependencies: a new theme changes what the variables resolve to
  useEffect(() => {
    const parent = element.current as HTMLDivElement;
    const made = new uPlot(options(parent, lines.length, levelNames.match(/\w+/g) ?? [], setHovered), [], parent);
    const resizer = new ResizeObserver(() => made.setSize({ width: parent.clientWidth, height: parent.clientHeight }));
    resizer.observe(parent);
    setPlot(made);
    return () => {
      resizer.disconnect();
      made.destroy();
    };
  }, [lines.length, levelNames, colours]);

  const start = (readings[0]?.time ?? Date.now() / 1000) - WINDOW; // lets the levels span the whole width
  useEffect(() => {
    if (plot?.series.length !== 1 + lines.length + levels.length) return;
    plot.setData([
      [start, ...readings.map((each) => each.time)],
      ...lines.map((line) => [null, ...readings.map((each) => line.at(each) ?? null)]),
      ...levels.map((level) => Array(readings.length + 1).fill(level.rate)),
    ]);
  }, [plot, start, readings, lines, levels]);

  const pointed = hovered ? readings[hovered - 1] : undefined;
  const shown = pointed ?? readings.at(-1);
  const peak = Math.max(0, ...lines.flatMap((line) => readings.map((each) => line.at(each) ?? 0)));
  return (
    <div className="chart">
      <div
        ref={element}
        className="plot"
        style={{ height }}
        role="img"
        aria-label={`${label}, with a peak of ${rate(peak)}`}
      />
      <ul className="legend">
        {lines.map((line, index) => {
          const value = shown && line.at(shown);
          return (
            <li key={line.label}>
              <i style={{ color: `var(--line-${index})` }} />
              {line.label} <b>{typeof value === "number" ? rate(value) : "–"}</b>
            </li>
          );
        })}
        {levels.map((level) => (
          <li key={level.label}>
            <i className="dashed" style={{ color: `var(--${level.label.toLowerCase()})` }} />
            {level.label} <b>{rate(level.rate)}</b>
          </li>
        ))}
        <li className="last">{pointed ? `at ${timeOfDay(pointed.time * 1000)}` : `Peak ${rate(peak)}`}</li>
      </ul>
    </div>
  );
}
