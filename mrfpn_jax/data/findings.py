"""What the audit can find, and how it is told."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from mrfpn_jax.console import printable, say
from mrfpn_jax.data import limits
from mrfpn_jax.errors import UserError, some_of

REFUSED, REPAIRED, NOTED = ACTIONS = "refused", "repaired", "noted"
_MESSAGES = {
    REFUSED: {
        "bad_labels": "labels cannot be read",
        "yolo_pixels": "YOLO values look like pixels. Divide them by the image's width and height",
        "wrong_size": "images are not of their labelled size. Restore the original images, or "
        "scale the labels to these",
        "too_many_pixels": f"images have over {limits.PIXELS:,} pixels. Cut them into tiles",
        "too_many_objects": f"images have over {limits.OBJECTS_IN_AN_IMAGE:,} objects. Cut them "
        "into tiles",
        "many_images_lost": "too many images are missing or unreadable. Restore them, or set "
        "data.images to the folder that has them",
        "many_labels_lost": "too many images have no label file. Add the files (without objects, "
        "for a background), or take those images out",
        "unclear_image": "labels fit several images. Remove the others, or set data.images",
        "unclear_rotation": "photos are stored upside down, mirrored or square, and it cannot be "
        "told which way up they were labelled, since other photos were labelled both ways. Save "
        "them without an EXIF tag, as they were labelled",
        "no_run": "no run can be set up",
        "box_format": "the boxes do not seem to be in this format's convention",
    },
    REPAIRED: {
        "missing_image": "labelled images are missing, and are left out",
        "unreadable_image": "images are truncated or unreadable, and are left out",
        "missing_labels": "listed images have no label file, and are left out",
        "empty_box": "boxes are empty, single points or outside the image, and are left out",
        "inverted_box": "boxes have swapped corners, which are put in order",
        "box_over_border": "boxes reach over the border, and are clipped",
        "labelled_as_stored": "photos were labelled without their EXIF rotation; the model sees "
        "them upright, with the labels turned too",
        "size_as_stored": "photos were labelled upright, but given the size that they are stored "
        "in; the size is corrected",
        "all_crowd": "objects are marked iscrowd, as some exports do with every mask; they are "
        "read as single objects",
        "similar_classes": "classes differ only in case or spaces, and are one class",
        "parent_category": "parent categories have no objects, and take no output",
        "leaked_image": "pictures are also in the evaluation split, and are left out of training",
    },
    NOTED: {
        "held_out": "images are held out for evaluation, and are not trained on",
        "evaluated_on_training": "images are both trained on and evaluated, so the scores will be "
        "too high",
        "near_duplicate": "images look much like a training image, so the scores may be too high",
        "unlabelled_image": "images have no labels or are in no split, and are not used",
        "background_image": "images have no label file, and are backgrounds, as is YOLO's custom",
        "rotated_image": "photos are turned upright by their EXIF tag",
        "many_crowds": "many objects are marked iscrowd, and are neither learned nor scored",
        "class_not_trained": "classes have no objects to learn from, and will score 0",
        "class_not_evaluated": "classes have no objects to evaluate on, and get no score",
        "case_kept": "short class names differ only in case, and are kept apart",
        "small_objects": "classes have many objects too small for the model at this image size",
        "few_detections": "images have more objects than eval.max_detections lets the model find",
        "damaged_image": "images end as they should but cannot be decoded; a run skips them",
        "bad_mask": "masks cannot be read; their boxes are used",
        "no_mask": "objects have no mask, and count for boxes alone",
        "source": "about the source",
    },
}
_KINDS = {kind: (action, text) for action in ACTIONS for kind, text in _MESSAGES[action].items()}
# Each split finds these anew, and once is enough.
_OF_ALL_SPLITS = ("parent_category", "case_kept")


class Finding(NamedTuple):
    kind: str
    where: str  # a file, perhaps with a line; or a class
    detail: str = ""
    image: str = ""  # the picture that shows it, where that is not `where`
    box: tuple[float, ...] | None = None
    split: str = ""

    def __str__(self) -> str:
        return printable(f"{self.where} ({self.detail})" if self.detail else self.where)


class Group(NamedTuple):
    """The findings of one kind in one split."""

    kind: str
    action: str
    split: str
    message: str
    findings: list[Finding]

    def line(self, examples: int) -> str:
        if self.kind == "source":
            return "\n".join(f"Noted of {printable(f.where)}: {f.detail}" for f in self.findings)
        split = f" in {printable(self.split)}" if self.split else ""
        return (
            f"{self.action.capitalize()}{split} ({len(self.findings):,}): {self.message}: "
            f"{some_of(self.findings, examples)}"
        )

    def as_json(self) -> dict[str, Any]:
        items = [
            {key: getattr(finding, key) for key in ("where", "detail", "image", "box")}
            for finding in self.findings
        ]
        return {
            **{key: getattr(self, key) for key in ("kind", "action", "split", "message")},
            "count": len(items),
            "items": [{key: value for key, value in item.items() if value} for item in items],
        }


def grouped(findings: Iterable[Finding]) -> list[Group]:
    """The gravest first."""
    groups: dict[tuple[str, str], Group] = {}
    for finding in findings:
        if finding.kind in _OF_ALL_SPLITS:
            finding = finding._replace(split="")
            if (finding.kind, "") in groups and finding in groups[finding.kind, ""].findings:
                continue
        if (key := (finding.kind, finding.split)) not in groups:
            action, message = _KINDS[finding.kind]
            groups[key] = Group(finding.kind, action, finding.split, message, [])
        groups[key].findings.append(finding)
    order = list(_KINDS)
    return sorted(groups.values(), key=lambda group: order.index(group.kind))


def require_usable(findings: Iterable[Finding]) -> None:
    if refused := grouped(f for f in findings if f.kind in _MESSAGES[REFUSED]):
        raise UserError("\n".join(group.line(examples=3) for group in refused))


def tell(findings: Iterable[Finding]) -> None:
    for group in grouped(findings):
        say(group.line(examples=2))
