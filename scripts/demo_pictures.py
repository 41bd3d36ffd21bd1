"""The demo model's training pictures, drawn by formula. Every painter draws a whole batch at once."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

SIZE = 64


class Canvas:
    """A batch of pictures, with x and y running from -1 to 1 and y pointing down."""

    def __init__(self, count: int, device: torch.device) -> None:
        self.count, self.device = count, device
        axis = torch.linspace(-1, 1, 2 * SIZE, device=device)  # drawn at twice the size, for smooth edges
        self.x, self.y = axis.view(1, 1, 1, -1), axis.view(1, 1, -1, 1)
        self.pixels = torch.zeros(count, 3, 2 * SIZE, 2 * SIZE, device=device)

    def between(self, low: float, high: float) -> Tensor:
        return torch.empty(self.count, 1, 1, 1, device=self.device).uniform_(low, high)

    def palette(self, *palettes: str) -> tuple[Tensor, ...]:
        """For each picture, the colours of one of these lists of hex codes, slightly varied."""
        table = torch.tensor([[list(bytes.fromhex(code)) for code in line.split()] for line in palettes]) / 255
        chosen = table.to(self.device)[torch.randint(len(palettes), (self.count,), device=self.device)]
        chosen = chosen * (1 + 0.04 * torch.randn(self.count, 1, 3, device=self.device))
        return chosen[..., None, None].unbind(1)

    def wave(self, along: Tensor, frequency: float) -> Tensor:
        return torch.sin(along * frequency * self.between(0.8, 1.25) + self.between(0, math.tau))

    def paint(self, colour: Tensor | float, cover: Tensor) -> None:
        self.pixels = mix(self.pixels, colour, cover)

    def sky(self, top: Tensor, horizon: Tensor, level: Tensor | float) -> None:
        self.pixels = mix(top, horizon, ((self.y + 1) / (level + 1)).square()).expand_as(self.pixels)

    def sun(self, colour: Tensor, x: Tensor, y: Tensor, radius: Tensor) -> None:
        distance = torch.hypot(self.x - x, self.y - y)
        self.paint(colour, 0.6 * torch.exp(-(distance - radius) * 4))
        self.paint(0.5 + 0.5 * colour, inside(radius - distance))


def mix(a: Tensor, b: Tensor | float, share: Tensor) -> Tensor:
    return a + (b - a) * share.clamp(0, 1)


def inside(depth: Tensor) -> Tensor:
    """Cover, from the distance inside an edge."""
    return (depth * SIZE + 0.5).clamp(0, 1)


def mountains(c: Canvas) -> None:
    top, haze, sun, near = c.palette(
        "3b2f7d ffb07c ffe9b0 231942", "2a6f97 d6efe6 fffbe0 0b3c49", "b5446e ffd08a fff3c4 40203f",
        "0d1b4c 6c8fd0 e8f0ff 0a1230",
    )  # fmt: skip
    c.sky(top, haze, 0.1)
    c.sun(sun, c.between(-0.6, 0.6), c.between(-0.6, -0.3), c.between(0.13, 0.22))
    for layer in range(4):
        peaks = torch.asin(0.98 * c.wave(c.x, 4.5 - 0.8 * layer))
        depth = c.y - (0.27 * layer - 0.12 + 0.11 * peaks + 0.03 * c.wave(c.x, 10 - layer))
        rock = mix(mix(haze, top, torch.full_like(top, 0.45)), near, torch.full_like(top, 0.12 + 0.29 * layer))
        c.paint(mix(rock, haze, depth * (0.9 - 0.25 * layer)), inside(depth))


def planet(c: Canvas) -> None:
    light, dark, ring, space = c.palette(
        "ffe0a8 d9793d f2d6b0 2a1a4a", "a8f0ff 2f6fd6 d0e4ff 101f4d", "ffc2d9 a347ba ffe2c4 2b1247",
        "d8f5b0 1f9e89 f5f0c8 0c2a3d",
    )  # fmt: skip
    x, y, radius, tilt = (
        c.x - c.between(-0.12, 0.12),
        c.y - c.between(-0.12, 0.12),
        c.between(0.38, 0.52),
        c.between(-0.6, 0.6),
    )
    u, v = (x * tilt.cos() + y * tilt.sin()) / radius, (y * tilt.cos() - x * tilt.sin()) / radius
    distance = torch.hypot(u, v)
    c.pixels = mix(space * (0.75 + 0.35 * c.y), dark, 0.45 * torch.exp(-(distance - 1) * 2.5))
    z = (1 - distance.square()).clamp(min=0).sqrt()
    bands = 0.5 + 0.4 * c.wave(v - 0.25 * z, 8)
    shade = (0.35 + 0.55 * z - 0.5 * (x + 0.6 * y) / radius).clamp(0.12, 1.05)
    globe = inside((1 - distance) * radius)
    c.paint(mix(dark, light, bands) * shade, globe)
    orbit = torch.hypot(u, v / c.between(0.26, 0.38))
    cover = inside((0.24 - (orbit - 1.56).abs()) * 0.2) * torch.where(v > 0, 1.0, 1 - globe)
    c.paint(ring * (0.85 - 0.12 * u) * (1 - 0.5 * (orbit - 1.5)), 0.92 * cover)


def flower(c: Canvas) -> None:
    tip, base, heart, ground = c.palette(
        "ffd6e5 e0407b ffd34d 1d4d3f", "ffe45c f07f13 6b3410 1f5673", "ffffff b9c4f5 ffc233 2f6b3c",
        "d5b8ff 6a3fd1 ffe27a 173b45",
    )  # fmt: skip
    x, y, size, turn = (
        c.x - c.between(-0.1, 0.1),
        c.y - c.between(-0.1, 0.1),
        c.between(0.72, 0.88),
        c.between(0, math.tau),
    )
    distance, angle = torch.hypot(x, y) / size, torch.atan2(y, x) + turn
    c.pixels = ground * (1.25 - 0.35 * distance - 0.2 * c.y)
    for reach, offset, brightness in ((1.0, 0.0, 0.8), (0.82, math.pi / 2, 1.0)):
        petal = torch.cos(3 * angle + offset).abs()
        depth = reach * (0.35 + 0.65 * petal**0.6) - distance
        c.paint(0.0, 0.3 * (1 + depth * 8).clamp(0, 1))
        c.paint(brightness * mix(base, tip, distance / reach * (0.7 + 0.5 * petal) - 0.15), inside(depth * size))
    c.paint(heart * (1.0 - 0.9 * distance - 0.9 * (x + y)), inside((0.21 - distance) * size))


def sailboat(c: Canvas) -> None:
    top, haze, sun, sea = c.palette(
        "4a3a8c ff9e6b ffe6a1 232a5c", "2b8fd6 d4f1f9 fffbe0 0b5c8a", "d1587a ffd69a fff4c9 35517d",
        "0f1c4d 4f74b8 e8f0ff 0a1638",
    )  # fmt: skip
    level, sun_x = c.between(0.1, 0.3), c.between(-0.65, 0.65)
    c.sky(top, haze, level)
    c.sun(sun, sun_x, c.between(-0.55, -0.1), c.between(0.14, 0.22))
    depth = c.y - level
    c.paint(mix(haze, sea, 0.5 + 0.9 * depth), inside(depth))
    ripples = 0.75 + 0.25 * torch.cos(24 * (depth.abs() + 0.05).sqrt())
    c.paint(
        sun, 0.7 * inside(depth) * ripples * torch.exp(-((c.x - sun_x) / (0.12 + 0.25 * depth.abs())).square() - depth)
    )
    size = c.between(0.75, 1.05)
    x, y = (c.x - c.between(-0.4, 0.4)) / size, (c.y - level - 0.33) / size
    c.paint(0.5 * sea, 0.5 * torch.exp(-(x / 0.35).square() - ((y - 0.15) / 0.1).square()))
    c.paint(0.45 * sea + 0.05, inside(torch.minimum(0.065 - (y - 0.065).abs(), 0.42 - x.abs() - y)))
    for side, height, width, colour in ((1, 0.95, 0.4, 0.7 + 0.3 * sun), (-1, 0.75, 0.33, 0.45 + 0.5 * haze)):
        out = side * x - 0.02
        edge = width * (1 + y / height) - out
        c.paint(colour * (1 - 0.4 * out), inside(torch.minimum(torch.minimum(out, -y - 0.04), edge)))


PAINTERS = (mountains, planet, flower, sailboat)


def draw(subject: int, count: int, device: torch.device) -> Tensor:
    """`count` pictures by PAINTERS[subject]: (count, 3, SIZE, SIZE), from -1 to 1."""
    canvas = Canvas(count, device)
    PAINTERS[subject](canvas)
    return F.avg_pool2d(canvas.pixels.clamp(0, 1), 2) * 2 - 1
