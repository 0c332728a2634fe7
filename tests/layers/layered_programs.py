"""Random programs with unrolled layers, written as people write them."""

import random
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

MESH = AbstractMesh((2, 4), ("a", "b"), (AxisType.Auto,) * 2)
SPECS = [P(), P("a"), P("b"), P(None, "a"), P(None, "b"), P("a", "b"), P("b", "a"), P(("a", "b"))]
OPEN = [P(P.UNCONSTRAINED, "b"), P("a", P.UNCONSTRAINED)]


def pin(x, spec):
    return lax.with_sharding_constraint(x, NamedSharding(MESH, spec))


def norm(x, w, shared, spec):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w[0]


def manual(x, w, shared, spec):
    body = lambda x, w: lax.psum(x @ w, "b")  # noqa: E731
    return jax.shard_map(body, mesh=MESH, in_specs=(P("a", "b"), P("b")), out_specs=P("a"))(x, w)


STEPS = {
    "matmul": lambda x, w, shared, spec: x @ w,
    "residual": lambda x, w, shared, spec: x + jax.nn.gelu(x @ w) @ w.T,
    "relu": lambda x, w, shared, spec: jax.nn.relu(x + w),
    "norm": norm,
    "constraint": lambda x, w, shared, spec: pin(x, spec),
    "shared weight": lambda x, w, shared, spec: x @ shared["w"],
    "shared mask": lambda x, w, shared, spec: jax.nn.softmax(jnp.where(shared["mask"], x, -1e9)),
    "constant": lambda x, w, shared, spec: x * shared["table"],
    "transpose": lambda x, w, shared, spec: x.T,
    "reshape": lambda x, w, shared, spec: jnp.tanh(x.reshape(2, 4, 8)).reshape(8, 8),
    "roll": lambda x, w, shared, spec: jnp.roll(x, 1, 0) * w,
    "cumsum": lambda x, w, shared, spec: jnp.cumsum(x, 1),
    "scan": lambda x, w, shared, spec: lax.scan(lambda c, _: (jnp.sin(c @ w), None), x, length=2)[0],
    "cond": lambda x, w, shared, spec: lax.cond(x.sum() > 0, lambda: x @ w, lambda: x * 2),
    "manual": manual,
    "lookup": lambda x, w, shared, spec: x + w[shared["ids"]],
}


def layered_program(seed, layers=None):
    rng = random.Random(seed)
    layers = layers or rng.choice([14, 17, 24])
    steps = [
        (STEPS[name], rng.choice(SPECS + OPEN)) for name in rng.choices(list(STEPS), k=rng.randint(1, 4))
    ]
    steps.insert(rng.randint(0, len(steps)), (STEPS[rng.choice(["matmul", "residual"])], P()))
    is_remat, is_scoped, has_skip, has_aux, is_named = (rng.random() < 0.3 for _ in range(5))
    mode = rng.choice(["forward", "gradient", "momentum", "momentum"])

    def block(x, weights, shared):
        for (step, spec), w in zip(steps, weights):
            x = step(x, w, shared, spec)
        return x

    def loss(params, x, w, ids):
        index = jnp.arange(8)
        shared = {"w": w, "ids": ids, "mask": index[:, None] >= index, "table": jnp.sin(index * 1.0)}
        earlier, aux = x, 0.0
        for number in range(layers):
            with jax.named_scope(f"layer_{number}" if is_scoped else "layer"):
                run = jax.checkpoint(block) if is_remat else block
                y = run(x, params[f"layer_{number}" if is_named else number], shared)
            earlier, x = x, y + earlier if has_skip else y
            aux = aux + (x * x).sum() if has_aux else aux
        return x.mean() + aux

    def train(params, momentum, *rest):
        value, grads = jax.value_and_grad(loss)(params, *rest)
        scale = lax.rsqrt(sum(jnp.square(g).sum() for g in jax.tree.leaves(grads)))
        momentum = jax.tree.map(lambda m, g: 0.9 * m + scale * g, momentum, grads)
        return value, momentum, jax.tree.map(lambda p, m: p - 0.1 * m, params, momentum)

    def argument(spec, shape=(8, 8), dtype=jnp.float32):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(MESH, spec))

    specs = rng.choices(SPECS, k=len(steps))
    params = [list(map(argument, specs)) for _ in range(layers)]
    if rng.random() < 0.25:
        rng.choice(params)[rng.randrange(len(steps))] = argument(rng.choice(SPECS))
    params = {f"layer_{number}": own for number, own in enumerate(params)} if is_named else params
    rest = argument(rng.choice(SPECS)), argument(rng.choice(SPECS)), argument(P("a"), (8,), jnp.int32)
    jit = partial(jax.jit, keep_unused=rng.random() < 0.5)
    if mode == "momentum":
        traced = jit(train, donate_argnums=(0, 1)).trace(params, params, *rest)
    else:
        traced = jit(loss if mode == "forward" else jax.grad(loss)).trace(params, *rest)
    return traced.lower(lowering_platforms=("cpu",))


def described(program):
    """All that a per-device program holds, with numbers in place of its ops and values."""
    record = program.propagation
    modules = record.source, program.source, program.module
    numbers = {}
    for module in modules:
        for thing in (*module.main.walk(), *module.main.values(), *module.results):
            numbers.setdefault(thing, len(numbers))

    for value in program.source.main.values():  # a shard may have been removed as dead
        for local in program.bound[value].copies.values() if value in program.bound else ():
            numbers.setdefault(local, len(numbers))

    def plain(thing):
        if type(thing).__name__ in ("Value", "Instruction"):
            return numbers.get(thing, "gone")
        if type(thing).__name__ == "Sharded":
            return plain([getattr(thing, name) for name in thing.__slots__])
        if type(thing).__name__ == "Change":
            return plain(thing[:-1])
        if type(thing) is dict:
            return {key: plain(value) for key, value in thing.items()}
        return list(map(plain, thing)) if isinstance(thing, list | tuple) else thing

    def entries(mapping):
        return [(numbers[key], plain(value)) for key, value in mapping.items() if key in numbers]

    found = {"inputs": program.inputs, "outputs": program.outputs, "grid": program.grid}
    for name, module in zip(("annotated", "local"), modules[1:]):
        ops, values = list(module.main.walk()), [*module.main.values(), *module.results]
        found[f"{name} ops"] = [
            (op.op, op.name, op.attrs, op.frontend, op.location, plain([op.operands, op.results, op.origin]))
            for op in ops
        ]
        found[f"{name} values"] = [
            (v.type, v.name, v.sharding, v.declared, plain(v.producer)) for v in values
        ]
        found[f"{name} outputs"] = [plain(region.outputs) for region in module.main.regions()]
        found[f"{name} header"] = module.name, module.notes, module.buffers, module.meshes
    for name in ("bound", "causes", "reshards", "fallbacks", "avoided_sums"):
        found[name] = dict(entries(getattr(program, name)))
    found["contents"] = dict(entries(program.contents))
    for name in ("counterparts", "copied", "adopted", "in_shardings", "owners", "changes"):
        found[name] = dict(entries(getattr(record, name)))
    return found
