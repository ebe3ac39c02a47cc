"""Small notebooks and PDFs."""

import base64
import io
import json

import PIL.Image


def png(colour="red"):
    PIL.Image.new("RGB", (40, 30), colour).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def as_base64(data):
    return base64.b64encode(data).decode()


def plot(colour="red"):
    data = {"image/png": base64.encodebytes(png(colour)).decode(), "text/plain": ["<Figure size 40x30>"]}
    return {"data": data, "metadata": {}, "output_type": "display_data"}


def printed(text):
    return {"name": "stdout", "output_type": "stream", "text": text.splitlines(keepends=True)}


def code(source, *outputs):
    lines = source.splitlines(keepends=True)
    return {"cell_type": "code", "execution_count": None, "metadata": {}, "outputs": list(outputs), "source": lines}


def notebook(*cells, minor=4, **style):
    """As Jupyter writes it, unless `style` says otherwise."""
    metadata = {"kernelspec": {"language": "python", "name": "python3"}}
    whole = {"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": minor}
    return json.dumps(whole, **{"indent": 1, "ensure_ascii": False} | style) + "\n"


def pdf(*pages, trailer=""):
    """Each page is given as its text."""
    kids = " ".join(f"{4 + 2 * index} 0 R" for index in range(len(pages)))
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Count {len(pages)}/Kids[{kids}]>>"]
    objects.append("<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>")
    for text in pages:
        content = "BT /F 10 Tf 14 TL 20 770 Td " + " ".join(f"({line})'" for line in text.split("\n")) + " ET"
        page = "/Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Resources<</Font<</F 3 0 R>>>>"
        objects.append(f"<<{page}/Contents {len(objects) + 2} 0 R>>")
        objects.append(f"<</Length {len(content)}>>\nstream\n{content}\nendstream")
    body, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, each in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{each}\nendobj\n"
    return f"{body}{table}trailer\n<</Size {len(objects) + 1}/Root 1 0 R{trailer}>>\nstartxref\n{len(body)}\n%%EOF\n"


def scanned(*colours):
    first, *rest = (PIL.Image.new("RGB", (85, 110), colour) for colour in colours)
    first.save(buffer := io.BytesIO(), "PDF", save_all=True, append_images=rest)
    return buffer.getvalue()
