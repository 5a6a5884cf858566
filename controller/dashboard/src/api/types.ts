// Short names for the types that `make lint` generates from the server's OpenAPI document.
import type { components } from "./schema";

export type Schemas = components["schemas"];
export type Status = Schemas["Status"];
export type NodeStatus = Schemas["NodeStatus"];
export type SliceStatus = Schemas["SliceStatus"];
export type TunnelStatus = Schemas["TunnelStatus"];
export type ClientStatus = Schemas["ClientStatus"];
export type GatewayStatus = Schemas["GatewayStatus"];
export type Slice = Schemas["SliceReply"];
export type Alert = Schemas["Alert"];
export type FabricEvent = Schemas["Event"];
export type LinkLoad = Schemas["LinkLoad"];
export type State = NodeStatus["state"];
