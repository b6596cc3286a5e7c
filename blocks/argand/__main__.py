from argand.cli import main

main()
