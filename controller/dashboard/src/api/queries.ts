// Events say when to read again (live.ts). Only counters and ages, which raise none, are polled.
import { QueryClient, useInfiniteQuery, useQuery } from "@tanstack/react-query";
import { allPages, answer, api, named } from "./client";
import { token } from "./session";
import type { Status } from "./types";

const COUNTERS_EVERY = 2000;

export const cache = new QueryClient({
  // The browser's idea of being online says nothing of a server on this machine.
  defaultOptions: { queries: { retry: false, networkMode: "always" }, mutations: { networkMode: "always" } },
});
token.subscribe(() => cache.clear());

export const useIdentity = () =>
  useQuery({
    queryKey: ["identity"],
    queryFn: () => answer(api.GET("/api/v1/whoami")),
    staleTime: Number.POSITIVE_INFINITY,
    refetchInterval: ({ state }) => (state.data ? false : COUNTERS_EVERY),
  });

export function useRights() {
  const { role, tenant, ports } = useIdentity().data ?? {};
  return {
    writes: role === "admin" || role === "tenant",
    seesFabric: role === "admin" || role === "viewer",
    tenant,
    ports,
  };
}

/** A large status costs the server more, so it is asked for less often. */
const pace = (status?: Status) => Math.min(30_000, COUNTERS_EVERY + 5 * (status?.tunnels.length ?? 0));

export const useStatus = () =>
  useQuery({
    queryKey: ["status"],
    queryFn: () => answer(api.GET("/api/v1/status")),
    refetchInterval: ({ state }) => pace(state.error ? undefined : state.data),
  });

export const useTunnels = (slice: string) =>
  useQuery({
    queryKey: ["tunnels", slice],
    queryFn: () => allPages((page) => answer(api.GET("/api/v1/tunnels", { params: { query: { ...page, slice } } }))),
    refetchInterval: COUNTERS_EVERY,
  });

export const useUnderlay = (enabled: boolean) =>
  useQuery({
    queryKey: ["underlay"],
    queryFn: () => answer(api.GET("/api/v1/underlay")),
    refetchInterval: COUNTERS_EVERY,
    enabled,
  });

export const useSlices = () =>
  useQuery({
    queryKey: ["intent", "slices"],
    queryFn: () => allPages((query) => answer(api.GET("/api/v1/slices", { params: { query } }))),
  });

export async function readSlice(name: string) {
  const call = api.GET("/api/v1/slices/{name}", { params: named(name) });
  return { slice: await answer(call), etag: (await call).response.headers.get("ETag") ?? "" };
}

export const useSlice = (name: string) =>
  useQuery({ queryKey: ["intent", "slice", name], queryFn: () => readSlice(name) });

export const usePaths = (name: string, enabled: boolean) =>
  useQuery({
    queryKey: ["intent", "paths", name],
    queryFn: () => answer(api.GET("/api/v1/slices/{name}/paths", { params: named(name) })),
    enabled,
  });

export const useTopologyFile = () =>
  useQuery({
    queryKey: ["intent", "topology"],
    queryFn: () => answer(api.GET("/api/v1/topology", { params: { query: { format: "yaml" } }, parseAs: "text" })),
  });

export const useAudit = () =>
  useInfiniteQuery({
    queryKey: ["audit"],
    queryFn: ({ pageParam: cursor }) =>
      answer(api.GET("/api/v1/audit", { params: { query: { cursor, limit: 1000 } } })),
    initialPageParam: "",
    getNextPageParam: (page) => page.next,
    refetchInterval: 10_000, // tokens come and go without an event
  });

/** After our own write, so that the next page already shows it. */
export async function refreshAfterWrite() {
  await cache.invalidateQueries({ queryKey: ["intent"], refetchType: "none" });
  await cache.refetchQueries({ queryKey: ["status"] });
}
