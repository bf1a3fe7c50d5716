from gradoracle.cli import main

main()
