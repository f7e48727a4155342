from torchsets.cli import main

main()
