// Where everything goes on the map: switches in tiers, and each node under its switch. Pure.
// A force layout would tangle fifty nodes, and move them whenever one is added.
import { byName } from "../lib/format";

export type Point = { x: number; y: number };
export type Box = Point & { width: number; height: number; isSwitch: boolean };
export type Wire = { path: string; label: Point };
export type Layout = {
  boxes: Map<string, Box>;
  wires: Map<string, Wire & { ends: string[] }>;
  /** Nodes stand in columns, like servers in racks. */
  isRacked: boolean;
  width: number;
  height: number;
};

const MOST_IN_A_ROW = 6;
const TIER = 130;
const LANE = 5;
const SWITCH = { width: 132, height: 36, isSwitch: true };
const NODE = { width: 168, height: 54, isSwitch: false };
const RACKED_NODE = { width: 128, height: 34, isSwitch: false };

export const linkId = (ends: string[]) => [...ends].sort().join(" ");
const centre = (box: Box): Point => ({ x: box.x + box.width / 2, y: box.y + box.height / 2 });

function chunks<Item>(items: Item[], size: number): Item[][] {
  return Array.from({ length: Math.ceil(items.length / size) }, (_, at) => items.slice(at * size, (at + 1) * size));
}

/** The switches by their distance from the nodes, nearest first. */
function tiersOf(nodes: string[], switches: string[], neighbours: Map<string, string[]>): string[][] {
  const [left, tiers] = [new Set(switches), [] as string[][]];
  for (let below = nodes; left.size; below = tiers.at(-1) ?? []) {
    const reached = below.flatMap((each) => neighbours.get(each) ?? []).filter((each) => left.delete(each));
    tiers.push((reached.length ? reached : [...left]).sort(byName));
    if (!reached.length) break;
  }
  return tiers;
}

function placeInRing(nodes: string[], boxes: Layout["boxes"], isUpright: boolean) {
  const radius = Math.max(230, nodes.length * 34);
  nodes.forEach((name, index) => {
    const angle = Math.PI * (1 + (2 * index) / nodes.length);
    const [along, across] = [radius * Math.cos(angle), 0.6 * radius * Math.sin(angle)].map(Math.round) as [
      number,
      number,
    ];
    boxes.set(name, isUpright ? { ...NODE, x: across, y: along / 2.5 } : { ...NODE, x: along, y: across });
  });
}

function placeInTiers(nodes: string[], tiers: string[][], neighbours: Map<string, string[]>, layout: Layout) {
  const { boxes, wires, isRacked } = layout;
  const [leaves = [], ...upper] = tiers;
  const leavesOf = (node: string) => (neighbours.get(node) ?? []).filter((each) => leaves.includes(each)).sort(byName);
  const rows = isRacked ? Math.max(4, Math.ceil(Math.sqrt(2 * nodes.length))) : 1;
  const [least, top] = isRacked ? [RACKED_NODE, 95] : [NODE, TIER];
  const shape = {
    ...least,
    width: Math.max(least.width, ...nodes.map((name) => Math.min(260, 44 + 7.5 * name.length))),
  };
  const lanes: { node: string; leaf: string; x: number; y: number; end: number }[] = [];
  let x = 0;
  for (const leaf of [...leaves, undefined]) {
    const [members, start] = [nodes.filter((node) => leavesOf(node)[0] === leaf), x];
    for (const column of chunks(members, Math.ceil(members.length / Math.ceil(members.length / rows)) || 1)) {
      // Each link has its own lane beside the rack, so that each can show its own load.
      let lane = x + (isRacked ? LANE * column.flatMap(leavesOf).length : 0);
      x = lane + 8;
      column.forEach((node, row) => {
        const box = { ...shape, x, y: top + row * (shape.height + 6) };
        boxes.set(node, box);
        for (const [index, each] of isRacked ? leavesOf(node).entries() : []) {
          lanes.push({ node, leaf: each, x: lane, y: centre(box).y + index * LANE, end: x });
          lane -= LANE;
        }
      });
      x += shape.width + (isRacked ? 30 : 56);
    }
    if (leaf && !members.length) x += SWITCH.width + 40;
    if (leaf) boxes.set(leaf, { ...SWITCH, x: (start + x - (isRacked ? 30 : 48) - SWITCH.width) / 2, y: 0 });
  }
  upper.forEach((tier, level) => {
    const step = Math.max(SWITCH.width + 30, x / tier.length);
    tier.forEach((name, index) => {
      const middle = (x - (isRacked ? 30 : 48)) / 2 + step * (index - (tier.length - 1) / 2);
      boxes.set(name, { ...SWITCH, x: middle - SWITCH.width / 2, y: -(level + 1) * (isRacked ? 110 : TIER + 20) });
    });
  });
  for (const { node, leaf, x, y, end } of lanes) {
    const from = centre(boxes.get(leaf) as Box);
    const [bottom, bend] = [SWITCH.height, (SWITCH.height + top) / 2];
    const path = `M${from.x},${bottom} C${from.x},${bend} ${x},${bend} ${x},${top} V${y - 5} q0,5 5,5 H${end}`;
    wires.set(linkId([node, leaf]), { ends: [node, leaf], path, label: { x: end, y } });
  }
}

function straight(one: Box, other: Box, bows: boolean): Wire {
  const [low, high] = one.y > other.y ? [centre(one), centre(other)] : [centre(other), centre(one)];
  if (bows && low.y === high.y) {
    const top = { x: (low.x + high.x) / 2, y: low.y - 90 };
    return { path: `M${low.x},${low.y} Q${top.x},${top.y} ${high.x},${high.y}`, label: { x: top.x, y: low.y - 45 } };
  }
  // Links between tiers cross halfway, so their labels keep to one side of that.
  const along = one.isSwitch && other.isSwitch && Math.abs(low.x - high.x) > 100 ? 0.3 : 0.5;
  const label = { x: low.x + (high.x - low.x) * along, y: low.y + (high.y - low.y) * along };
  return { path: `M${low.x},${low.y} L${high.x},${high.y}`, label };
}

export function lay(nodeNames: string[], switches: string[], links: string[][], isNarrow: boolean): Layout {
  const nodes = [...nodeNames].sort(byName);
  const neighbours = new Map([...nodes, ...switches].map((name) => [name, [] as string[]]));
  for (const [one = "", other = ""] of links) {
    neighbours.get(one)?.push(other);
    neighbours.get(other)?.push(one);
  }
  const isRacked = switches.length > 0 && (isNarrow || nodes.length > MOST_IN_A_ROW);
  const layout: Layout = { boxes: new Map(), wires: new Map(), isRacked, width: 0, height: 0 };
  if (switches.length) placeInTiers(nodes, tiersOf(nodes, switches, neighbours), neighbours, layout);
  else placeInRing(nodes, layout.boxes, isNarrow);
  for (const ends of links) {
    const [one, other] = ends.map((name) => layout.boxes.get(name));
    if (one && other && !layout.wires.has(linkId(ends))) {
      layout.wires.set(linkId(ends), { ends, ...straight(one, other, switches.length > 0) });
    }
  }
  const boxes = [...layout.boxes.values()];
  const span = (from: (box: Box) => number, to: (box: Box) => number) =>
    Math.max(...boxes.map(to)) - Math.min(...boxes.map(from));
  layout.width = span(
    (box) => box.x,
    (box) => box.x + box.width,
  );
  layout.height = span(
    (box) => box.y,
    (box) => box.y + box.height,
  );
  return layout;
}

/** A tunnel is drawn beside the links, since it is not one. */
export function arc(one: Box, other: Box, isRacked: boolean): string {
  if (isRacked || one.x === other.x) {
    const [from, to] = one.x <= other.x ? [one, other] : [other, one];
    const [start, y1, y2] = [from.x + from.width, centre(from).y, centre(to).y];
    if (from.x === to.x) return `M${start},${y1} C${start + 32},${y1} ${start + 32},${y2} ${start},${y2}`;
    const middle = (start + to.x) / 2;
    return `M${start},${y1} C${middle},${y1} ${middle},${y2} ${to.x},${y2}`;
  }
  const [from, to] = [one, other].map((box) => ({ x: centre(box).x, y: box.y + box.height })) as [Point, Point];
  const dip = Math.min(56, 24 + Math.abs(from.x - to.x) / 12);
  return `M${from.x},${from.y} C${from.x},${from.y + dip} ${to.x},${to.y + dip} ${to.x},${to.y}`;
}
