"""The program that rewrites the outdated pages of the manual."""

from reference.pages import outdated

for path, text in outdated().items():
    path.write_text(text)
    print(f"Rewrote {path.name}")
