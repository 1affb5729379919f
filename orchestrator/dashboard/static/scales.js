// The axes of the parallel coordinates. Each places a value between 0 and 1.

import { metric, setting, shorten } from "./format.js";

const MAX_TICKS = 12;
/** Where a numeric axis has the values that are missing or not numbers. */
export const OFF = -0.09;

const thinned = (items) => items.filter((_, index) => index % Math.ceil(items.length / MAX_TICKS) === 0);
const label = (value) => (value == null ? "none" : setting(value));

function categorical(values) {
  const names = [...new Set(values.map(label))].sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  const places = new Map(names.map((name, index) => [name, names.length > 1 ? index / (names.length - 1) : 0.5]));
  return {
    place: (value) => places.get(label(value)),
    ticks: thinned(names).map((name) => [places.get(name), shorten(name, 18)]),
    /** A brush is kept as values, so that it means the same when new XPs stretch the axis. */
    encode: (low, high) => {
      const inside = names.filter((name) => low <= places.get(name) && places.get(name) <= high);
      return inside.length ? [inside[0], inside.at(-1)] : null;
    },
    decode: (ends) => ends.map((name, index) => (places.get(name) ?? index) + (index ? 0.02 : -0.02)),
  };
}

function roundTicks(low, high, isLog) {
  if (isLog && high / low >= 8) {
    const first = Math.floor(Math.log10(low));
    const decades = Array.from({ length: Math.ceil(Math.log10(high)) - first + 1 }, (_, index) => first + index);
    const multiples = decades.length > 5 ? [1] : [1, 2, 5];
    return thinned(decades.flatMap((power) => multiples.map((multiple) => Number(`${multiple}e${power}`))));
  }
  const rough = (high - low) / 7;
  const step = [1, 2, 5, 10].map((one) => one * 10 ** Math.floor(Math.log10(rough))).find((one) => one >= rough);
  return Array.from({ length: 9 }, (_, index) => Number(((Math.floor(low / step) + index) * step).toPrecision(12)));
}

function numeric(values, numbers, wanted, isMetric) {
  const [low, high] = [numbers[0], numbers.at(-1)];
  const isEven = numbers.length > 2 && numbers.every((one, index) => one === low + index * (numbers[1] - low));
  const canLog = low > 0 && high > low;
  const isSpread = !isEven && high / low >= (isMetric || numbers.length > 8 ? 30 : 4);
  const isLog = canLog && (wanted ? wanted === "log" : isSpread);
  const [forth, back] = isLog ? [Math.log, Math.exp] : [Number, Number];
  const width = forth(high) - forth(low);
  const place = (value) => (typeof value !== "number" ? OFF : width ? (forth(value) - forth(low)) / width : 0.5);
  const isListed = !width || (!isMetric && numbers.length <= 8);
  const marks = isListed ? numbers : roundTicks(low, high, isLog).filter((one) => low <= one && one <= high);
  const others = [...new Set(values.filter((value) => typeof value !== "number").map(label))];
  const text = (value) => (setting(value).length > 8 ? metric(value) : setting(value));
  const ticks = marks.map((one) => [place(one), text(one)]);
  if (others.length) ticks.push([OFF, shorten(others.join(", "), 18)]);
  const valueAt = (end) => (end < OFF / 2 ? "none" : Number(back(forth(low) + end * width).toPrecision(9)));
  const placeOf = (end, index) => (end === "none" ? OFF + (index ? 0.02 : -0.02) : place(Number(end)) || 0);
  const encode = (...ends) => (width ? ends.map(valueAt) : null);
  return { place, canLog, isLog, ticks, encode, decode: (ends) => ends.map(placeOf) };
}

/** `wanted` is "log", "linear", or nothing to choose by the values' spread. */
export function scale(values, wanted, isMetric) {
  const numbers = [...new Set(values.filter((value) => typeof value === "number"))].sort((a, b) => a - b);
  const texts = new Set(values.filter((value) => typeof value === "string"));
  const isNumeric = numbers.length && (isMetric || texts.size < 3);
  return isNumeric ? numeric(values, numbers, wanted, isMetric) : categorical(values);
}
