// What a node does with a model that it takes. This goes by its inputs and outputs, so other packs' nodes count too.
export const ACCELERATE = "OctavoAccelerate";
export const QUANTIZERS = ["OctavoQuantizeModel", "OctavoCalibrate"];

// Types that hold a model: a guider, the bundles of other packs, and the outputs of switches that take any type.
const HOLDS_MODEL = /(^|,)(MODEL|\*|UPSCALER)(,|$)|GUIDER|MATCHTYPE|PIPE|CONTEXT$|TUPLE|BUS$|KSAMPLER/;
const RESULT = /^(LATENT|IMAGE|VIDEO|AUDIO|SEGS)$/;
const SAMPLING_WIDGET = /^(sampler(_name)?|steps|denoise)$/;
const READS_WEIGHTS = /merge|save|train/i;
// What nodes make from a model's settings, without running it.
const SETTING = /^(SIGMAS|SAMPLER|FLOAT|INT|CONDITIONING|IC_LORA_PARAMETERS)$/;
const ONLY_LOOKS = ["OctavoReport", "AddNoise"];

export const isModel = (slot) => slot?.type === "MODEL";
export const holdsModel = (slot) => HOLDS_MODEL.test(slot?.type);

/** Whether a node is known to run without this input. Switches add such inputs as they are connected. */
export function isOptional(node, input) {
  const declared = node.constructor.nodeData?.input;
  return Boolean(declared) && !node.subgraph && !Object.hasOwn(declared.required ?? {}, input.name);
}

/** The nodes of Use Everywhere, which hand what they take to the inputs that have no link. */
export const isBroadcaster = (node) => /^Anything Everywhere/.test(node.type);

function samples(node) {
  const outputs = node.outputs ?? [];
  const gives = (type) => outputs.some((output) => output.type === type);
  const hasSettings =
    node.widgets?.some((widget) => SAMPLING_WIDGET.test(widget.name)) ||
    node.inputs.some((input) => input.type === "SAMPLER");
  return (gives("LATENT") && !gives("MODEL")) || (hasSettings && outputs.some((output) => RESULT.test(output.type)));
}

/** "samples"; "keeps" if the model must reach the input unchanged; or "indifferent". An unknown reader keeps. */
export function roleOf(node, input) {
  if (!node || node.subgraph || node.isVirtualNode || isBroadcaster(node)) return "indifferent";
  if (ONLY_LOOKS.includes(node.type)) return "indifferent";
  if (node.type === "OctavoBenchmark") return input.name === "stock_model" ? "keeps" : "samples";
  if (samples(node)) return "samples";
  if (QUANTIZERS.includes(node.type) || (isModel(input) && READS_WEIGHTS.test(node.type))) return "keeps";
  const outputs = node.outputs ?? [];
  const makesSettings = outputs.length > 0 && outputs.every((output) => SETTING.test(output.type));
  return isModel(input) && !outputs.some(holdsModel) && !makesSettings ? "keeps" : "indifferent";
}
