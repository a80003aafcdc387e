"""Assigning anchors to objects."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from mrfpn_jax.ops.boxes import iou

_OBJECTS_AT_A_TIME = 8


def match(anchors: Array, boxes: Array, valid: Array, threshold: float) -> tuple[Array, Array]:
    """Each anchor's object [B, A], and whether the anchor is positive [B, A].

    An anchor [A, 4] takes the object of `boxes` [B, G, 4] that it overlaps most, if the IoU
    reaches `threshold`. Every object also claims its own best anchor. Ties go to the first.
    Time follows the objects that are present, not the padding, and memory follows neither.
    """
    batch, slots = valid.shape
    group = min(_OBJECTS_AT_A_TIME, slots)

    def visit(index: Array, best: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        best_iou, best_object, best_anchor = best
        start = jnp.minimum(index * group, slots - group)
        overlaps = iou(lax.dynamic_slice_in_dim(boxes, start, group, 1)[:, :, None], anchors)
        present = lax.dynamic_slice_in_dim(valid, start, group, 1)
        overlaps = jnp.where(present[..., None], overlaps, -1)  # [B, group, A]
        for member in range(group):
            better = overlaps[:, member] > best_iou
            best_iou = jnp.where(better, overlaps[:, member], best_iou)
            best_object = jnp.where(better, start + member, best_object).astype(jnp.int32)
        claims = overlaps.argmax(2).astype(jnp.int32)
        return best_iou, best_object, lax.dynamic_update_slice_in_dim(best_anchor, claims, start, 1)

    slot = jnp.arange(slots, dtype=jnp.int32)
    slots_in_use = jnp.where(valid, slot + 1, 0).max()
    nothing = (
        jnp.full((batch, len(anchors)), -1, jnp.result_type(anchors, boxes)),
        jnp.zeros((batch, len(anchors)), jnp.int32),
        jnp.zeros((batch, slots), jnp.int32),
    )
    best_iou, best_object, best_anchor = lax.fori_loop(0, -(-slots_in_use // group), visit, nothing)

    def first_claimant(claims: Array, present: Array) -> Array:
        unclaimed = jnp.full(len(anchors), slots, jnp.int32)
        return unclaimed.at[claims].min(jnp.where(present, slot, slots))

    claimant = jax.vmap(first_claimant)(best_anchor, valid)
    claimed = claimant < slots
    return jnp.where(claimed, claimant, best_object), claimed | (best_iou >= threshold)
