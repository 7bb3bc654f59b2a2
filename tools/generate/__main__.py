from tools.generate import generate

for path in generate(write=True):
    print(f"Wrote {path}")
