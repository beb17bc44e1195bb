// Logsum counts the responses in a web server's access log by their status, and writes a report.
package main

import (
	"bufio"
	"fmt"
	"log"
	"maps"
	"os"
	"slices"
	"strings"
)

// In the Common Log Format, the status is the ninth field of a line.
const statusField = 8

func main() {
	log.SetFlags(0)
	if len(os.Args) != 3 {
		log.Fatal("usage: logsum LOG REPORT")
	}
	counts, err := countStatuses(os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	var report []byte
	for _, status := range slices.Sorted(maps.Keys(counts)) {
		report = fmt.Appendf(report, "%s: %d\n", status, counts[status])
	}
	if err := os.WriteFile(os.Args[2], report, 0o644); err != nil {
		log.Fatal(err)
	}
}

func countStatuses(path string) (map[string]int, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	counts := map[string]int{}
	lines := bufio.NewScanner(file)
	for lines.Scan() {
		if fields := strings.Fields(lines.Text()); len(fields) > statusField {
			counts[fields[statusField]]++
		}
	}
	return counts, lines.Err()
}
