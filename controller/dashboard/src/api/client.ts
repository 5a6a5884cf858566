import createClient from "openapi-fetch";
import type { paths } from "./schema";
import { endSession, token } from "./session";
import type { Schemas } from "./types";

const READ_TIMEOUT = 10_000;
const WRITE_TIMEOUT = 60_000;

/** The server answered, and said no. */
export class Refusal extends Error {
  readonly errors: Schemas["FieldError"][];

  constructor(
    readonly status: number,
    problem: Partial<Schemas["ProblemDocument"]> | undefined,
  ) {
    super(problem?.detail ?? `The server answered with the status ${status}.`);
    this.errors = problem?.errors ?? [];
  }
}

export async function send(request: Request, signal?: AbortSignal): Promise<Response> {
  const used = token.get();
  request.headers.set("Authorization", `Bearer ${used}`);
  const timeout = AbortSignal.timeout(request.method === "GET" ? READ_TIMEOUT : WRITE_TIMEOUT);
  const response = await fetch(request, { signal: signal ?? timeout, cache: "no-store" }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.status === 401 && used && used === token.get()) endSession("The token is unknown, expired or revoked.");
  return response;
}

export const api = createClient<paths>({ fetch: (request) => send(request) });

export async function answer<Data>(call: Promise<{ data?: Data; error?: unknown; response: Response }>): Promise<Data> {
  const { data, error, response } = await call;
  if (!response.ok) throw new Refusal(response.status, error as Schemas["ProblemDocument"] | undefined);
  return data as Data;
}

export const named = (name: string) => ({ path: { name } });

export async function allPages<Item>(
  page: (query: { limit: number; cursor: string }) => Promise<{ items: Item[]; next: string | null }>,
): Promise<Item[]> {
  const items: Item[] = [];
  for (let cursor: string | null = ""; cursor !== null; ) {
    const found = await page({ limit: 1000, cursor });
    items.push(...found.items);
    cursor = found.next;
  }
  return items;
}
