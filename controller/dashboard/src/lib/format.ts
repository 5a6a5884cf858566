const PREFIXES = ["", "K", "M", "G", "T", "P"];
const UNITS = [
  [86400, "d"],
  [3600, "h"],
  [60, "m"],
  [1, "s"],
] as const;

function scaled(amount: number): [string, string] {
  const rounded = Number(amount.toPrecision(3));
  const step = Math.max(0, Math.min(PREFIXES.length - 1, Math.floor(Math.log10(rounded || 1) / 3)));
  return [String(step ? Number((rounded / 1000 ** step).toPrecision(3)) : Math.round(amount)), PREFIXES[step] ?? ""];
}

export const rate = (bits: number) => `${scaled(bits).join(" ").replace("K", "k")}bit/s`;
export const shortRate = (bits: number) => scaled(bits).join("");
export const size = (bytes: number) => `${scaled(bytes).join(" ").replace("K", "k")}B`;
export const number = (amount: number) => amount.toLocaleString("en");
export const count = (amount: number, noun: string) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;
export const sum = (amounts: Iterable<number>) => [...amounts].reduce((total, each) => total + each, 0);
export const sentence = (text: string) => text.charAt(0).toUpperCase() + text.slice(1);

/** The server spells rates one way: 2.5G. */
export function parseRate(given: string | number | null | undefined): number | undefined {
  const found = String(given ?? "").match(/^([\d.]+)([KMGTP]?)$/);
  return found ? Number(found[1]) * 1000 ** PREFIXES.indexOf(found[2] ?? "") : undefined;
}

/** Its two largest units: 1h 5m. */
export function duration(seconds: number): string {
  let left = Math.round(Math.abs(seconds));
  const parts = UNITS.filter(([length]) => left >= length)
    .slice(0, 2)
    .map(([length, unit]) => {
      const whole = Math.floor(left / length);
      left -= whole * length;
      return whole ? `${whole}${unit}` : "";
    });
  return parts.join(" ").trim() || "0s";
}

const clock = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const calendar = new Intl.DateTimeFormat(undefined, { dateStyle: "medium" });
export const timeOfDay = (when: string | number) => clock.format(new Date(when));
export const date = (when: string | number) => calendar.format(new Date(when));

/** Puts dpu-2 before dpu-10. */
export const byName = new Intl.Collator("en", { numeric: true }).compare;

export function matches(query: string, ...texts: (string | null | undefined)[]): boolean {
  const all = texts.join("\n").toLowerCase();
  return query
    .toLowerCase()
    .split(/\s+/)
    .every((word) => all.includes(word));
}
