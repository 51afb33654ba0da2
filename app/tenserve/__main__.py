from tenserve.cli import main

main()
