// Values as people read them.

/** A metric, to four digits. The server sends NaN and the infinities as text. */
export function metric(value, keepsDigits = false) {
  if (typeof value !== "number") return value == null ? "" : String(value);
  const size = Math.abs(value);
  if (size >= 1e7 || (size && size < 1e-3)) return value.toExponential(2);
  return (Number.isInteger(value) && !keepsDigits) || size >= 1000 ? whole(value) : value.toPrecision(4);
}

/** A setting, exactly. */
export function setting(value) {
  const isTiny = typeof value === "number" && value && Math.abs(value) < 1e-4;
  return isTiny ? value.toExponential() : String(value);
}

export const isNotFinite = (value) => ["NaN", "inf", "-inf"].includes(value);
export const whole = (number) => Math.round(number).toLocaleString("en");
export const count = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
export const shorten = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

export function duration(seconds) {
  const minutes = Math.round(seconds / 60);
  if (seconds < 90) return `${Math.round(seconds)} s`;
  if (minutes < 60) return `${minutes} min`;
  if (minutes < 48 * 60) return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
  return `${Math.round(minutes / 1440)} days`;
}

export function date(seconds) {
  const options = { year: "numeric", month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" };
  return seconds ? new Date(seconds * 1000).toLocaleString(undefined, options) : "";
}
