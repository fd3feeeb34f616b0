// The single numbers, each with its explanation.

import { element, explained } from "./dom.js";
import { bytes, compact, milliseconds, percent, precise, whole } from "./format.js";

function figure(label, text, tip, note) {
  const value = text == null ? element("b.absent", "not measured") : element("b", text);
  const attributes = { "data-figure": label, ...explained(tip) };
  return element("div.figure", attributes, element("span", label), value, text != null && note && element("small", note));
}

const atStep = (label, found, tip) => figure(label, precise(found?.value), tip, `step ${whole(found?.step)}`);
const signed = (text, value) => text && (value > 0 ? `+${text}` : text.replace(/^-/, "−"));

export function stageFigures(values) {
  const { change, first_loss: first } = values;
  const latest = (name) => (values.not_finite?.includes(name) ? "not finite" : precise(values[name]));
  const relative = signed(percent(change / Math.abs(first)), change);
  return [
    figure("Loss", latest("loss"), "The training loss of the stage's latest step, before its update."),
    atStep("Best loss", values.best_loss, "The lowest training loss of any one step in this stage."),
    figure("Change from the start", signed(precise(change), change), "The latest loss minus the loss of the stage's first step.", relative),
    atStep("Validation loss", values.val_loss, "The loss on held-out data at the latest evaluation. evaluation.every_steps sets how often that is."),
    atStep("Best validation loss", values.best_val_loss, "The lowest validation loss in this stage."),
    figure("Learning rate", precise(values.learning_rate), "The rate of the latest update, after the schedule."),
    figure("Tokens/s", whole(values.tokens_per_second), "Over all of the stage's steps so far, without compilation, evaluation, sampling or saving."),
    figure("ms a step", milliseconds(values.step_seconds), "The mean wall time of the stage's steps."),
    figure("Gradient norm", latest("gradient_norm"), "The norm of the latest step's gradients, before clipping."),
    figure("Tokens seen", compact(values.tokens_seen), "The tokens that this stage has trained on, with repeats."),
    figure("MFU", percent(values.mfu), "The share of the device's peak arithmetic that the stage's steps used. It needs a known peak, which the setting peak_tflops gives."),
    figure("Peak memory", bytes(values.peak_memory_bytes), "The highest that memory use had reached at any step of this stage: the device's, or on a CPU the process's."),
  ];
}

export function profileFigures(profile) {
  const share = (label, name, what) => figure(label, percent(profile?.shares?.[name]), `The share of a profiled step spent ${what}.`);
  const ratio = profile?.backward_over_forward;
  return [
    share("Forward", "forward", "on the forward pass"),
    share("Backward", "backward", "on the backward pass"),
    share("Optimizer", "optimizer", "on clipping and the update"),
    share("Data", "data", "waiting for a batch"),
    share("Sync", "sync", "with the device idle, between launching work and reading its results"),
    figure("Backward / forward", Number.isFinite(ratio) ? `${ratio.toFixed(2)}×` : null, "The backward pass's time over the forward pass's. About 2 is usual for matrix products."),
    figure("Operations a step", whole(profile?.operations), "How many operations the device ran in one step. Many small ones leave it waiting on launches."),
  ];
}
