"""Pure array functions.

Boxes are `(x0, y0, x1, y1)` in continuous pixels, and feature maps are NHWC.
In shapes: B batch, A anchors, G padded objects, K classes, N candidates, D detections,
S sampled anchors or regions.
"""
