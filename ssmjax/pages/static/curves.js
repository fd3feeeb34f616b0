// Arithmetic on curves, each {x, y}. A missing curve stays missing.

export const mapped = (curve, change) => curve && { x: curve.x, y: curve.y.map((y, index) => change(y, curve.x[index])) };

/**
 * A line fitted around each point: its height `y` and its `slope`.
 * Unlike a moving average, it neither lags nor bends at the ends.
 */
export function smoothed(curve, smoothing) {
  if (!curve) return undefined;
  const { x, y } = curve;
  const reach = Math.ceil(x.length * 0.15 * smoothing ** 2);
  const spacing = (x.at(-1) - x[0]) / (x.length - 1) || 1;
  const fits = x.map((centre, index) => {
    // A loss falls too steeply at first for a wide fit, so none reaches further than a third of the way back to step 0.
    const around = Math.max(1, Math.min(reach, Math.floor(centre / spacing / 3)));
    let [total, sumX, sumY, sumXX, sumXY, lowest, highest] = [0, 0, 0, 0, 0, Infinity, -Infinity];
    for (let other = Math.max(0, index - around); other <= Math.min(x.length - 1, index + around); other++) {
      const weight = 1 - Math.abs(other - index) / (around + 1);
      const offset = x[other] - centre;
      total += weight;
      sumX += weight * offset;
      sumY += weight * y[other];
      sumXX += weight * offset * offset;
      sumXY += weight * offset * y[other];
      lowest = Math.min(lowest, y[other]);
      highest = Math.max(highest, y[other]);
    }
    const slope = (total * sumXY - sumX * sumY) / (total * sumXX - sumX * sumX);
    const height = Math.min(highest, Math.max(lowest, (sumY - slope * sumX) / total));
    return { slope, height: reach && Number.isFinite(height) ? height : y[index] };
  });
  return { x, y: fits.map((it) => it.height), slope: fits.map((it) => it.slope) };
}

/** From the smoothed time, because a mean of rates would be ruled by the fastest steps. */
export function throughput({ tokens, seconds }, smoothing) {
  const [amounts, times] = [tokens, seconds].map((it) => smoothed(it?.mean, smoothing));
  return amounts && mapped(times, (time, step) => heightAt(amounts, step) / time);
}

export function heightAt({ x, y }, step) {
  const next = x.findIndex((it) => it >= step);
  if (next <= 0) return y.at(next);
  return y[next - 1] + ((y[next] - y[next - 1]) * (step - x[next - 1])) / (x[next] - x[next - 1]);
}

/** The mean of several curves, and their standard deviation, as far as all of them have come. */
export function averaged(curves) {
  if (curves.length === 1) return { mean: curves[0] };
  if (!curves.every((it) => it?.x.length)) return {};
  const { x } = curves.reduce((shortest, it) => (it.x.at(-1) < shortest.x.at(-1) ? it : shortest));
  const points = x.map((step) => statistics(curves.map((it) => heightAt(it, step))));
  return { mean: { x, y: points.map((it) => it.mean) }, spread: points.map((it) => it.spread) };
}

function statistics(values) {
  const mean = values.reduce((sum, it) => sum + it, 0) / values.length;
  return { mean, spread: Math.sqrt(values.reduce((sum, it) => sum + (it - mean) ** 2, 0) / (values.length - 1)) };
}

/** The part between two steps, and a point beyond each, so that the other axis can fit what is in view. */
export function within(trace, range) {
  if (!range) return trace;
  const start = Math.max(0, trace.x.findLastIndex((step) => step <= range[0]));
  const end = trace.x.findIndex((step) => step >= range[1]) + 1 || trace.x.length;
  return { ...trace, x: trace.x.slice(start, end), y: trace.y.slice(start, end) };
}
