"""Random discrete models, with the full joint table that enumeration gives."""

import numpy as np

import factree as ft


def random_table(shape, rng, zeros):
    return rng.random(shape) ** 2 * (rng.random(shape) >= zeros)


def random_net(rng, count=8, zeros=0.25):
    net = ft.discrete.BayesNet()
    sizes = rng.integers(1, 5, count)
    operands = []
    for child in range(count):
        parents = rng.permutation(child)[: rng.integers(4)].tolist()
        table = random_table(sizes[[*parents, child]], rng, zeros)
        table[..., 0] += table.sum(axis=-1) == 0
        table /= table.sum(axis=-1, keepdims=True)
        net.add(f"v{child}", sizes[child], table, [f"v{parent}" for parent in parents])
        operands += [table, [*parents, child]]
    return net, np.einsum(*operands, range(count))


def parity_table(bits, odd):
    return 1.0 * (np.indices([2] * bits).sum(axis=0) % 2 == odd)


def random_graph(rng, count=8, zeros=0.1, tree=False):
    """With tables of any scale, constants and parity checks."""
    graph = ft.discrete.FactorGraph()
    sizes = rng.choice([1, 2, 2, 2, 3, 5], count)
    operands = []
    for variable, size in enumerate(sizes):
        graph.add_variable(f"v{variable}", size)
        operands += [np.ones(size), [variable]]
    scopes = [
        rng.permutation(count)[: rng.integers(2 if tree else 4)].tolist() for _ in range(count)
    ]
    joined = 1
    while tree and joined < count:
        new = range(joined, min(count, joined + rng.integers(1, 4)))
        scopes.append(rng.permutation([rng.integers(joined), *new]).tolist())
        joined = new.stop
    for scope in scopes:
        if len(scope) > 1 and (sizes[scope] == 2).all() and rng.random() < 0.6:
            odd = rng.integers(2)
            table = parity_table(len(scope), odd)
            graph.add_parity(scope, odd)
        else:
            table = random_table(sizes[scope], rng, zeros * bool(scope)) * 10.0 ** rng.integers(
                -3, 4
            )
            graph.add_factor(scope, table)
        operands += [table, scope]
    return graph, np.einsum(*operands, range(count))


def random_evidence(rng, joint):
    """Hard and soft findings, and the joint table multiplied by them."""
    evidence = {}
    for variable in rng.permutation(joint.ndim)[: rng.integers(4)].tolist():
        size = joint.shape[variable]
        state = rng.integers(size)
        is_soft = rng.random() < 0.4
        weights = 3 * rng.random(size) if is_soft else np.eye(size)[state]
        evidence[f"v{variable}"] = weights.tolist() if is_soft else str(state)
        joint = np.einsum(joint, range(joint.ndim), weights, [variable], range(joint.ndim))
    return evidence, joint


def marginal(joint, variables):
    return np.einsum(joint, range(joint.ndim), list(variables)) / joint.sum()


def sprinkler():
    net = ft.discrete.BayesNet()
    states = ["no", "yes"]
    net.add("cloudy", states, [0.5, 0.5])
    net.add("sprinkler", states, [[0.5, 0.5], [0.9, 0.1]], "cloudy")
    net.add("rain", states, [[0.8, 0.2], [0.2, 0.8]], "cloudy")
    net.add_noisy_or("wet", states, {"sprinkler": 0.9, "rain": 0.9})
    return net
