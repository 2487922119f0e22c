"""The code in the manual."""

import re


def blocks(text, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", text)
