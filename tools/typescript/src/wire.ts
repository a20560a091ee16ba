/** The API's types, and its snake_case fields in camelCase. */

import type { components } from "./openapi.js";

export type Wire = components["schemas"];

type CamelName<Name> = Name extends `${infer Head}_${infer Tail}`
  ? `${Head}${Capitalize<CamelName<Tail>>}`
  : Name;

/** Only the top level is renamed, since the keys of `env` and `labels` are the user's. */
export type Camel<T> = { [Name in keyof T as CamelName<Name>]: T[Name] };

export type SandboxInfo = Camel<Wire["Sandbox"]>;
export type Snapshot = Camel<Wire["Snapshot"]>;
export type Checkpoint = Camel<Wire["Checkpoint"]>;
export type Rollback = Camel<Wire["Rollback"]>;
export type FileInfo = Camel<Wire["FileInfo"]>;
export type Change = Camel<Wire["Change"]>;
export type Display = Wire["Display"];
export type Logs = Camel<Omit<Wire["Logs"], "process">> & {
  process: Camel<Wire["Process"]> | null;
};

export function fromWire<T extends object>(reply: T): Camel<T> {
  const camel = (name: string) => name.replace(/_(.)/g, (_, next: string) => next.toUpperCase());
  return renamed(reply, camel) as Camel<T>;
}

export function toWire<T>(options: Camel<T>): T {
  return renamed(options, (name) => name.replace(/[A-Z]/g, "_$&").toLowerCase()) as T;
}

function renamed(value: object, rename: (name: string) => string): object {
  return Object.fromEntries(Object.entries(value).map(([name, field]) => [rename(name), field]));
}

/** A path under /v1, in which each segment stays one, whatever it holds. */
export function route(...segments: string[]): string {
  if (segments.includes("")) {
    throw new TypeError("an id or a name cannot be empty");
  }
  return ["/v1", ...segments.map(encodeURIComponent)].join("/");
}

/** A `?` and the fields that are set. An array is a field that is repeated. */
export function query(fields: Record<string, string | boolean | readonly string[] | undefined>) {
  const pairs = Object.entries(fields).flatMap(([name, value]) =>
    [value ?? []].flat().map((one): [string, string] => [name, String(one)]),
  );
  return pairs.length ? `?${new URLSearchParams(pairs)}` : "";
}
