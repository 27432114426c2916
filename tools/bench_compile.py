"""Print compile time against the number of steps, for the training step of an ever deeper network."""

import argparse
import gc
import time

import cobia as cb

WIDTH = 16
STEPS_A_LAYER = 6


def measure(layers: int, device: str) -> tuple[int, float]:
    """The steps left after the passes, and the processor time of the first call."""

    def loss(parameters: list[tuple[cb.Tensor, cb.Tensor]], x: cb.Tensor) -> cb.Tensor:
        for weight, bias in parameters:
            x = cb.tanh(cb.linear(x, weight, bias))
        return cb.mean(x)

    @cb.compile
    def train(parameters: list[tuple[cb.Tensor, cb.Tensor]], x: cb.Tensor) -> cb.Tensor:
        value, gradients = cb.value_and_grad(loss)(parameters, x)
        for layer, layer_gradients in zip(parameters, gradients, strict=True):
            for parameter, gradient in zip(layer, layer_gradients, strict=True):
                parameter -= 0.1 * gradient
        return value

    x = cb.randn(8, WIDTH, device=device)
    parameters = [
        (cb.randn(WIDTH, WIDTH, device=device) / WIDTH**0.5, cb.randn(WIDTH, device=device))
        for _ in range(layers)
    ]
    gc.collect()
    start = time.process_time()
    train(parameters, x)
    seconds = time.process_time() - start
    return len(train.explain(parameters, x).steps), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--steps", type=int, nargs="+", default=[1000, 3000, 10000], help="roughly")
    parser.add_argument("--repeats", type=int, default=5, help="the fastest counts")
    arguments = parser.parse_args()

    measure(3, arguments.device)  # Kernels are built and tuned once, whatever the depth.
    print(f"{'steps':>7} {'seconds':>8} {'us a step':>10}")
    rows = []
    for wanted in arguments.steps:
        layers = max(wanted // STEPS_A_LAYER, 1)
        steps, seconds = min(measure(layers, arguments.device) for _ in range(arguments.repeats))
        print(f"{steps:>7} {seconds:>8.2f} {seconds / steps * 1e6:>10.0f}", flush=True)
        rows.append((steps, seconds))
    (few, short), (many, long) = rows[0], rows[-1]
    print(f"{many / few:.1f} times the steps take {long / short:.1f} times as long")


if __name__ == "__main__":
    main()
